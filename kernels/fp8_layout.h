#pragma once

// How a checkpoint names and shapes an FP8 weight's scales, as vLLM and SGLang load them.

#include <array>
#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "kernels/box.h"

namespace rdmad {

// The suffixes on the weight's name. Despite "inv", both kinds of scale multiply the stored value.
inline constexpr absl::string_view kBlockScalesSuffix = "_scale_inv";
inline constexpr absl::string_view kTensorScaleSuffix = "_scale";
inline constexpr std::array kScaleSuffixes = {kBlockScalesSuffix, kTensorScaleSuffix};

inline bool IsFp8Weight(DType dtype) {
  return dtype == DType::kF8E4M3 || dtype == DType::kF8E4M3Fnuz || dtype == DType::kF8E5M2 ||
         dtype == DType::kF8E5M2Fnuz;
}

// Returns the blocks that `box` touches, as a box of the scales tensor. Blocks tile the last two
// dimensions, so the box needs at least two.
Box BlocksOf(Box box);

// Returns the blocks whose first element is in `box`. If some boxes tile a weight, their results
// tile its scales.
Box BlocksStartingIn(Box box);
Interval BlocksStartingIn(Interval elements);

// Whether `scales` has one element for each block of a weight of `shape`.
bool AreBlockScales(DimsView shape, DimsView scales);

// Returns the part of `box` that consists of whole blocks, if any. `shape` is the weight's shape.
std::optional<Box> FindWholeBlocks(DimsView shape, Box box);

// Returns the rest of `box`, outside FindWholeBlocks, as boxes that each touch at most
// `most_blocks`. In each dimension such a box either starts at a block's start or lies within one
// block, so blocks can be counted from the box's own first element.
std::vector<Box> ListCutBlocks(DimsView shape, const Box& box, int64_t most_blocks);

// For each matrix of `inner`, the element at which it starts in a dense row-major `outer`.
std::vector<int64_t> ListMatrixStarts(const Box& inner, const Box& outer);

// Checks that a reader that holds `box` of a weight, and the boxes `scales` of its block scales,
// has the scales that it needs.
absl::Status CheckScalesFit(DimsView shape, const Box& box, absl::Span<const Box* const> scales);

}  // namespace rdmad
