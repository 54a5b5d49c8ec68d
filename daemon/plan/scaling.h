#pragma once

#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "daemon/plan/layout.h"

namespace rdmad::plan {

// Which elements of an FP8 weight each of its scales is for, as far as the two shapes show.
struct Scaling {
  // Along one dimension of the scales, each is for `block` indexes of one of the weight's.
  struct Axis {
    size_t scales_dimension;
    size_t weight_dimension;
    int64_t block;
  };

  // Nothing, if no known way of scaling the weight gives that shape. The ways are: by tensor, by
  // expert, by row or column, by fused part, by group within a row or column, and by block.
  static std::optional<Scaling> Infer(const TensorSpec& weight, const TensorSpec& scales);

  // Both give boxes with a dimension for each axis: of the scales that a box of the weight needs,
  // and of those that a box of the scales holds.
  Box Needed(const Box& weight) const;
  Box Held(const Box& scales) const;

  // Such a box as one of scales of that shape.
  Box InScales(const Box& box, DimsView shape) const;

  // Dimensions of size 1 have none, and nor have those whose meaning only a kernel knows.
  absl::InlinedVector<Axis, 3> axes;
};

}  // namespace rdmad::plan
