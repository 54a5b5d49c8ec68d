#include "kernels/fp8_layout.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/status.h"
#include "kernels/fp8_bits.h"

namespace rdmad {
namespace {

const char* NameSide(const Box& box, size_t d) {
  return d + 1 == box.dimensions() ? "columns" : "rows";
}

absl::Status BlameCut(DimsView shape, const Box& box, size_t d, int64_t cut) {
  const int64_t start = cut - (cut % kFp8BlockSide);
  return InvalidArgument("%s %d:%d cut through the FP8 block of %s %d:%d", NameSide(box, d),
                         box.offset[d], box.end(d), NameSide(box, d), start,
                         std::min(start + kFp8BlockSide, shape[d]));
}

int64_t BlocksBefore(int64_t element) { return (element + kFp8BlockSide - 1) / kFp8BlockSide; }

Box WithSide(Box box, size_t d, int64_t start, int64_t end) {
  box.offset[d] = start;
  box.extent[d] = end - start;
  return box;
}

// Trims `box` to whole blocks in dimension `d`, and returns the parts cut off before and after.
std::array<Box, 2> TrimSide(DimsView shape, size_t d, Box& box) {
  const int64_t start = std::min(BlocksBefore(box.offset[d]) * kFp8BlockSide, box.end(d));
  const int64_t end = box.end(d) == shape[d]
                          ? box.end(d)
                          : std::max(start, box.end(d) / kFp8BlockSide * kFp8BlockSide);
  std::array<Box, 2> trimmed = {WithSide(box, d, box.offset[d], start),
                                WithSide(box, d, end, box.end(d))};
  box = WithSide(box, d, start, end);
  return trimmed;
}

// Halves the box between blocks, until each half is small enough.
void AddInHalves(const Box& box, int64_t most_blocks, std::vector<Box>& boxes) {
  const Box blocks = BlocksOf(box);
  if (blocks.Elements() <= most_blocks) return boxes.push_back(box);
  const size_t d = std::ranges::max_element(blocks.extent) - blocks.extent.begin();
  const int64_t side = d + 2 < box.dimensions() ? 1 : kFp8BlockSide;
  const int64_t middle = (blocks.offset[d] + (blocks.extent[d] / 2)) * side;
  AddInHalves(WithSide(box, d, box.offset[d], middle), most_blocks, boxes);
  AddInHalves(WithSide(box, d, middle, box.end(d)), most_blocks, boxes);
}

// Adds three boxes: the parts of `box` before, after and within its whole columns of blocks.
void AddByColumns(DimsView shape, Box box, std::vector<Box>& boxes) {
  for (Box& edge : TrimSide(shape, box.dimensions() - 1, box)) boxes.push_back(std::move(edge));
  boxes.push_back(std::move(box));
}

}  // namespace

Box BlocksOf(Box box) {
  for (size_t d = box.dimensions() - 2; d < box.dimensions(); ++d) {
    const int64_t end = BlocksBefore(box.end(d));
    box.offset[d] /= kFp8BlockSide;
    if (box.extent[d] > 0) box.extent[d] = end - box.offset[d];
  }
  return box;
}

Box BlocksStartingIn(Box box) {
  for (size_t d = box.dimensions() - 2; d < box.dimensions(); ++d) {
    const Interval blocks = BlocksStartingIn(Interval{box.offset[d], box.extent[d]});
    box.offset[d] = blocks.offset;
    box.extent[d] = blocks.extent;
  }
  return box;
}

Interval BlocksStartingIn(Interval elements) {
  const int64_t first = BlocksBefore(elements.offset);
  return {first, BlocksBefore(elements.offset + elements.extent) - first};
}

bool AreBlockScales(DimsView shape, DimsView scales) {
  return shape.size() >= 2 && DimsView(BlocksOf(Box::Whole(shape)).extent) == scales;
}

std::optional<Box> FindWholeBlocks(DimsView shape, Box box) {
  for (size_t d = box.dimensions() - 2; d < box.dimensions(); ++d) TrimSide(shape, d, box);
  return box.Elements() == 0 ? std::nullopt : std::optional(std::move(box));
}

std::vector<Box> ListCutBlocks(DimsView shape, const Box& box, int64_t most_blocks) {
  std::vector<Box> edges;
  Box middle = box;
  for (const Box& rows : TrimSide(shape, box.dimensions() - 2, middle)) {
    AddByColumns(shape, rows, edges);
  }
  for (Box& edge : TrimSide(shape, box.dimensions() - 1, middle)) edges.push_back(std::move(edge));
  std::vector<Box> boxes;
  for (const Box& edge : edges) {
    if (edge.Elements() > 0) AddInHalves(edge, most_blocks, boxes);
  }
  return boxes;
}

std::vector<int64_t> ListMatrixStarts(const Box& inner, const Box& outer) {
  if (inner.Elements() == 0) return {};
  const Dims strides = DenseStrides(outer.extent);
  const size_t d = inner.dimensions() - 2;
  int64_t first = 0;
  for (size_t i = 0; i < strides.size(); ++i) {
    first += (inner.offset[i] - outer.offset[i]) * strides[i];
  }
  std::vector<int64_t> starts(inner.Elements() / inner.extent[d] / inner.extent[d + 1], first);
  for (int64_t index = 0; int64_t& start : starts) {
    int64_t rest = index++;
    for (size_t i = d; i-- > 0; rest /= inner.extent[i])
      start += rest % inner.extent[i] * strides[i];
  }
  return starts;
}

absl::Status CheckScalesFit(DimsView shape, const Box& box, absl::Span<const Box* const> scales) {
  if (box.Elements() == 0) return absl::OkStatus();
  const Box needed = BlocksOf(box);
  int64_t lacking = needed.Elements();
  for (const Box* held : scales) {
    const std::optional<Box> common = lacking > 0 ? Intersect(*held, needed) : std::nullopt;
    if (common) lacking -= common->Elements();
  }
  if (lacking > 0) {
    return InvalidArgument("its box %s needs box %s of its scales, but comes with %s%s",
                           box.ToString(), needed.ToString(),
                           scales.empty() ? "none" : scales.front()->ToString(),
                           scales.size() > 1 ? " and others that do not cover that" : "");
  }
  // An engine's kernel counts blocks from its shard's first row, so a shard that starts inside a
  // block would be scaled wrongly. A reader that has all the scales is trusted to handle that.
  for (size_t d = box.dimensions() - 2; d < box.dimensions(); ++d) {
    if (box.offset[d] % kFp8BlockSide == 0 || needed.extent[d] == 1) continue;
    const Box all = BlocksOf(Box::Whole(shape));
    if (std::ranges::none_of(scales, [&](const Box* held) { return *held == all; })) {
      return BlameCut(shape, box, d, box.offset[d]);
    }
  }
  return absl::OkStatus();
}

}  // namespace rdmad
