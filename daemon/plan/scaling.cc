#include "daemon/plan/scaling.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/fp8_bits.h"

namespace rdmad::plan {
namespace {

// A block is square, or has no side over 128. Longer blocks are not accepted, because one rank's
// 128 x 128 scales, wrongly pushed for the whole weight, would look just like them.
constexpr std::array<int64_t, 7> kBlockSides = {128, 64, 32, 16, 8, 256, 512};

// The parts of a fused matrix may differ in size, as Q, K and V do, unless they are many.
constexpr int64_t kMostUnevenParts = 8;
constexpr int64_t kLeastRowsInEvenPart = 64;

// Fused parts that were quantised separately may each end in a short block. One extra block is
// accepted for every this many.
constexpr int64_t kBlocksPerShortBlock = 16;

// MXFP8 has a one-byte scale for each 32 columns. Kernels shuffle the scales in padded tiles of 128
// x 4.
constexpr int64_t kMxGroup = 32;
constexpr int64_t kMxTileRows = 128;
constexpr int64_t kMxTileGroups = 4;

int64_t CountBlocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

// The group size that splits `size` into `count` groups, if a known scheme uses that size.
std::optional<int64_t> FindGroupSize(int64_t size, int64_t count) {
  if (count == 1 || count == size) return size / count;
  for (const int64_t side : kBlockSides) {
    if (CountBlocks(size, side) == count) return side;
  }
  if (size % count == 0 && size / count % kMxGroup == 0) return size / count;
  return std::nullopt;
}

// Neither shape may be empty.
class ScalingFinder {
 public:
  ScalingFinder(DimsView weight, DimsView scales) : weight_(weight), scales_(scales) {}

  std::optional<Scaling> Find() && {
    // Experts, or a convolution's channels, come first in both.
    size_t next = 0;
    for (; next + 2 < weight_.size() && next < scales_.size() && scales_[next] == weight_[next];
         ++next) {
      Map(next, next, 1);
    }
    if (Box::Whole(scales_.subspan(next)).Elements() == 1 || FitsRest(next)) {
      return std::move(scaling_);
    }
    return std::nullopt;
  }

 private:
  bool Map(size_t scales_dimension, size_t weight_dimension, int64_t block) {
    if (scales_[scales_dimension] > 1) {
      scaling_.axes.push_back({scales_dimension, weight_dimension, block});
    }
    return true;
  }

  bool FitsRest(size_t first) {
    const size_t left = scales_.size() - first;
    if (weight_.size() == 1) {
      const auto group = left == 1 ? FindGroupSize(weight_[0], scales_[0]) : std::nullopt;
      return group && Map(0, 0, *group);
    }
    if (first + 2 != weight_.size()) return Broadcasts(first);
    if (left == 1) return FitsVector(first);
    if (left == 2) return FitsMatrix(first, first + 1);
    // ModelOpt keeps a dimension of 1 for each side of a block.
    return left == 4 && scales_[first + 1] == 1 && scales_[first + 3] == 1 &&
           FitsMatrix(first, first + 2);
  }

  // As NumPy would, from the last dimension. That is how experts share scales.
  bool Broadcasts(size_t first) {
    if (scales_.size() > weight_.size()) return false;
    const size_t shift = weight_.size() - scales_.size();
    for (size_t d = first; d < scales_.size(); ++d) {
      if (scales_[d] != 1 && scales_[d] != weight_[d + shift]) return false;
      Map(d, d + shift, 1);
    }
    return true;
  }

  bool FitsVector(size_t d) {
    for (const size_t side : {rows(), columns()}) {
      if (scales_[d] == weight_[side]) return Map(d, side, 1);
    }
    return IsOneForEachPart(scales_[d]);
  }

  bool IsOneForEachPart(int64_t count) const {
    const int64_t size = weight_[rows()];
    return count <= std::min(size, kMostUnevenParts) ||
           (size % count == 0 && size / count >= kLeastRowsInEvenPart);
  }

  bool FitsMatrix(size_t a, size_t b) {
    if (FitsBlocks(a, b, kFp8BlockSide, kFp8BlockSide) || FitsGroups(a, b)) return true;
    for (const int64_t height : kBlockSides) {
      for (const int64_t width : kBlockSides) {
        const bool plausible = height == width || std::max(height, width) <= kFp8BlockSide;
        if (plausible && FitsBlocks(a, b, height, width)) return true;
      }
    }
    // Some kernels take their scales transposed.
    if (FitsBlocks(b, a, kFp8BlockSide, kFp8BlockSide) || FitsGroups(b, a)) return true;
    return HasShortBlocks(a, b) || (scales_[b] == 1 && IsOneForEachPart(scales_[a]));
  }

  bool FitsBlocks(size_t a, size_t b, int64_t height, int64_t width) {
    return scales_[a] == CountBlocks(weight_[rows()], height) &&
           scales_[b] == CountBlocks(weight_[columns()], width) && Map(a, rows(), height) &&
           Map(b, columns(), width);
  }

  bool FitsGroups(size_t a, size_t b) {
    const auto height = FindGroupSize(weight_[rows()], scales_[a]);
    const auto width = FindGroupSize(weight_[columns()], scales_[b]);
    return height && width && (*height == 1 || *width == 1) && FitsBlocks(a, b, *height, *width);
  }

  bool HasShortBlocks(size_t a, size_t b) {
    const int64_t least = CountBlocks(weight_[rows()], kFp8BlockSide);
    return scales_[a] > least && scales_[a] - least <= least / kBlocksPerShortBlock &&
           scales_[b] == CountBlocks(weight_[columns()], kFp8BlockSide) &&
           Map(b, columns(), kFp8BlockSide);
  }

  size_t rows() const { return weight_.size() - 2; }
  size_t columns() const { return weight_.size() - 1; }

  const DimsView weight_;
  const DimsView scales_;
  Scaling scaling_;
};

// Recognises the layouts that can be told only by their number of elements: the rows of all experts
// in one dimension, and MXFP8's shuffled tiles.
bool FitsByCount(const TensorSpec& weight, const TensorSpec& scales) {
  if (weight.shape.size() < 2) return false;
  const int64_t count = Box::Whole(scales.shape).Elements();
  const int64_t columns = weight.shape.back();
  const int64_t rows = weight.shape[weight.shape.size() - 2];
  const int64_t matrices = Box::Whole(weight.shape).Elements() / rows / columns;
  if (matrices > 1 && scales.shape.front() == count && count == matrices * rows) return true;
  const int64_t tiles =
      CountBlocks(rows, kMxTileRows) * CountBlocks(columns, kMxGroup * kMxTileGroups);
  return DTypeBits(scales.dtype) == 8 && count == matrices * tiles * kMxTileRows * kMxTileGroups;
}

}  // namespace

std::optional<Scaling> Scaling::Infer(const TensorSpec& weight, const TensorSpec& scales) {
  if (Box::Whole(weight.shape).Elements() == 0) return Scaling();
  if (Box::Whole(scales.shape).Elements() == 0) return std::nullopt;
  std::optional<Scaling> found = ScalingFinder(weight.shape, scales.shape).Find();
  if (!found && FitsByCount(weight, scales)) found.emplace();
  return found;
}

Box Scaling::Needed(const Box& weight) const {
  Box needed;
  for (const auto& [unused, d, block] : axes) {
    needed.offset.push_back(weight.offset[d] / block);
    needed.extent.push_back(CountBlocks(weight.end(d), block) - needed.offset.back());
  }
  return needed;
}

Box Scaling::Held(const Box& scales) const {
  Box held;
  for (const Axis& axis : axes) {
    held.offset.push_back(scales.offset[axis.scales_dimension]);
    held.extent.push_back(scales.extent[axis.scales_dimension]);
  }
  return held;
}

Box Scaling::InScales(const Box& box, DimsView shape) const {
  Box full = Box::Whole(shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    full.offset[axes[i].scales_dimension] = box.offset[i];
    full.extent[axes[i].scales_dimension] = box.extent[i];
  }
  return full;
}

}  // namespace rdmad::plan
