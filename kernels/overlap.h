#pragma once

// Whether strided views of memory share a byte.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/copy.h"

namespace rdmad {

// The bytes that a view takes up: a run, repeated along some axes.
struct Footprint {
  struct Axis {
    int64_t count;
    int64_t stride_bytes;  // Not negative.
  };

  // The view must not be empty. It fails as a copy would, if the view cuts through a byte.
  static absl::StatusOr<Footprint> Of(DType dtype, const View& view);

  int64_t start = 0;  // The lowest address.
  int64_t run_bytes = 0;
  absl::InlinedVector<Axis, 1> axes;  // By stride, smallest first.
};

struct Overlap {
  size_t first;  // Two indexes, which are equal for a view that overlaps itself.
  size_t second;
  bool proved = true;  // If not, these are the two at which the search gave up.
};

// Returns nothing only if no byte is taken up twice. Views may interleave.
//
// The question is NP-hard, so the search gives up within about a second. Slices of dense tensors
// take O(n log n), and only strides that have nothing to do with each other come near that limit.
std::optional<Overlap> FindOverlap(absl::Span<const Footprint> footprints);

}  // namespace rdmad
