#pragma once

#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "daemon/plan/layout.h"

namespace rdmad::plan {

// Which elements of an FP8 weight each scale applies to, as inferred from the two shapes.
struct Scaling {
  // Along `scales_dimension`, each scale applies to `block` indexes of `weight_dimension`.
  struct Axis {
    size_t scales_dimension;
    size_t weight_dimension;
    int64_t block;
  };

  // Returns nothing if no known scheme gives scales of that shape. The schemes are: by tensor, by
  // expert, by row or column, by fused part, by group within a row or column, and by block.
  static std::optional<Scaling> Infer(const TensorSpec& weight, const TensorSpec& scales);

  // The scales that a box of the weight needs, as a box with one dimension for each axis.
  Box Needed(const Box& weight) const;
  // The scales that a box of the scales tensor holds, in the same form.
  Box Held(const Box& scales) const;

  // Converts a box from Needed or Held to a box of the scales tensor, whose shape is `shape`.
  Box InScales(const Box& box, DimsView shape) const;

  // There is no axis for a dimension of size 1, or for one whose order only a GPU kernel knows.
  absl::InlinedVector<Axis, 3> axes;
};

}  // namespace rdmad::plan
