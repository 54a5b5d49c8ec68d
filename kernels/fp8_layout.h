#pragma once

// How a checkpoint names and shapes an FP8 weight's scales, as vLLM and SGLang load them.

#include <array>
#include <optional>
#include <vector>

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

// The blocks whose first element is in `box`. Boxes that tile a weight so tile its scales.
Box BlocksStartingIn(Box box);
Interval BlocksStartingIn(Interval elements);

// Whether `scales` has one element for each block of a weight of `shape`.
bool AreBlockScales(DimsView shape, DimsView scales);

// The part of a box of a weight of `shape` that is whole blocks, if any is.
std::optional<Box> FindWholeBlocks(DimsView shape, Box box);

// The rest of it, as boxes that each touch at most `most_blocks`. On each side such a box starts
// with a block or lies within one, so blocks that are counted from its first element are right.
std::vector<Box> ListCutBlocks(DimsView shape, const Box& box, int64_t most_blocks);

// For each matrix of `inner`, the element at which it starts in a dense row-major `outer`.
std::vector<int64_t> ListMatrixStarts(const Box& inner, const Box& outer);

// Checks that whoever holds `box` of such a weight can scale it with those boxes of its scales.
absl::Status CheckScalesFit(DimsView shape, const Box& box, absl::Span<const Box* const> scales);

}  // namespace rdmad
