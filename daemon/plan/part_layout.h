#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "daemon/plan/layout.h"

namespace rdmad::plan {

// Which interval of one dimension a rank holds. There are three forms:
//
//   - If `ranks_per_step` is zero, every rank holds [first, first + second).
//   - Otherwise, if `second` is zero, the dimension is cut into `first` chunks, and a rank holds
//     chunk `rank / ranks_per_step % first`. That describes any axis of a device mesh.
//   - Otherwise the rule is for FP8 block scales. Their weight's dimension, of size `second`, is
//     cut into chunks as above, and a rank holds the scales of the blocks that start in its chunk.
struct DimensionRule {
  int64_t ranks_per_step = 0;
  int64_t first = 0;
  int64_t second = 0;

  Interval For(int64_t size, int rank) const;
  bool operator==(const DimensionRule&) const = default;
};

// One rank's shards, with boxes given as rules of the rank. Ranks that shard alike therefore have
// equal layouts, and a version of 256 such ranks is stored, sent and checked as one.
struct PartLayout {
  struct Shard {
    TensorSpec tensor;
    absl::InlinedVector<DimensionRule, 2> rules;
    bool per_rank = false;

    Box BoxFor(int rank) const;
    bool IsCutLike(const Shard& other) const {
      return tensor.SameTypeAs(other.tensor) && rules == other.rules;
    }
  };

  // Finds rules that give `layout`'s boxes at `rank`.
  static std::shared_ptr<const PartLayout> Generalise(const Layout& layout, int rank,
                                                      int world_size);

  // Parses and validates a peer's layout. On success, every rank's boxes lie within their tensors.
  static absl::StatusOr<std::shared_ptr<const PartLayout>> Parse(DocumentRef document,
                                                                 const Workspace& workspace = {});

  DocumentRef document;
  std::vector<Shard> shards;
  Aliases aliases;
};

using PartLayoutRef = std::shared_ptr<const PartLayout>;

// Where each shard of one rank lies in that rank's segment.
struct PartIndex {
  PartIndex(PartLayoutRef part_layout, int part_rank);

  PartLayoutRef layout;
  int rank;
  std::vector<uint64_t> offsets_bytes;
  uint64_t size_bytes = 0;
};

using PartIndexRef = std::shared_ptr<const PartIndex>;

}  // namespace rdmad::plan
