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

  // The view must not be empty. Fails, as PlanCopy does, if the view cuts through a byte.
  static absl::StatusOr<Footprint> Of(DType dtype, const View& view);

  int64_t start = 0;  // The lowest address.
  int64_t run_bytes = 0;
  absl::InlinedVector<Axis, 1> axes;  // By stride, smallest first.
};

struct Overlap {
  size_t first;  // Indexes of two footprints. They are equal for a view that overlaps itself.
  size_t second;
  bool proved = true;  // False if the search gave up at these two without an answer.
};

// Returns nullopt only if no byte is covered twice. Views may interleave.
//
// The problem is NP-hard, so the search gives up within about a second. Slices of dense tensors
// take O(n log n). Only views with unrelated strides come near the limit.
std::optional<Overlap> FindOverlap(absl::Span<const Footprint> footprints);

}  // namespace rdmad
