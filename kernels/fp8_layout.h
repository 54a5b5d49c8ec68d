#pragma once

// How a checkpoint names and shapes an FP8 weight's scales, as vLLM and SGLang load them.

#include <array>

#include "absl/strings/string_view.h"
#include "kernels/box.h"

namespace rdmad {

// What follows the weight's name. Despite "inv", a stored value is multiplied by either.
inline constexpr absl::string_view kBlockScalesSuffix = "_scale_inv";
inline constexpr absl::string_view kTensorScaleSuffix = "_scale";
inline constexpr std::array kScaleSuffixes = {kBlockScalesSuffix, kTensorScaleSuffix};

inline bool IsFp8Weight(DType dtype) {
  return dtype == DType::kF8E4M3 || dtype == DType::kF8E4M3Fnuz || dtype == DType::kF8E5M2 ||
         dtype == DType::kF8E5M2Fnuz;
}

// The blocks that `box` touches, as a box of the scales. Blocks tile the last two dimensions, and
// the box must have those.
Box BlocksOf(Box box);

// Whether `scales` has one element for each block of a weight of `shape`.
bool AreBlockScales(DimsView shape, DimsView scales);

// Checks that a box of a weight of `shape` holds all of each block that it touches.
absl::Status CheckWholeBlocks(DimsView shape, const Box& box);

// Checks that whoever holds `box` of such a weight can scale it with those boxes of its scales.
absl::Status CheckScalesFit(DimsView shape, const Box& box, absl::Span<const Box* const> scales);

}  // namespace rdmad
