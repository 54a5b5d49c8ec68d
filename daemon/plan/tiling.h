#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "kernels/box.h"

namespace rdmad::plan {

class SearchBudget;

// One rank's shard of a tensor.
struct TileSource {
  int rank = 0;
  uint32_t entry = 0;  // An index into Manifest::Tensor::entries.
};

struct Placement {
  Box box;
  TileSource source;
  bool per_rank = false;
};

// A box, and the shards that hold it. More than one means replicas, which must be equal.
struct Tile {
  Box box;
  absl::InlinedVector<TileSource, 1> sources;
};

// Non-empty boxes that cover a tensor exactly once.
using Tiling = std::vector<Tile>;

// Merges equal boxes into replicas. Any other overlap, or a gap, is an error that names the ranks.
absl::StatusOr<Tiling> BuildTiling(DimsView shape, std::vector<Placement> placements,
                                   SearchBudget& budget);

}  // namespace rdmad::plan
