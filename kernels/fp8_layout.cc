#include "kernels/fp8_layout.h"

#include <algorithm>
#include <string>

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

// The most equal shares, up to `limit`, that leave every block whole.
int64_t MostEvenShares(int64_t size, int64_t limit) {
  if (size % kFp8BlockSide != 0) return 1;
  while (limit > 1 && size / kFp8BlockSide % limit != 0) --limit;
  return limit;
}

}  // namespace

Box BlocksOf(Box box) {
  for (size_t d = box.dimensions() - 2; d < box.dimensions(); ++d) {
    const int64_t end = (box.end(d) + kFp8BlockSide - 1) / kFp8BlockSide;
    box.offset[d] /= kFp8BlockSide;
    if (box.extent[d] > 0) box.extent[d] = end - box.offset[d];
  }
  return box;
}

bool AreBlockScales(DimsView shape, DimsView scales) {
  return shape.size() >= 2 && DimsView(BlocksOf(Box::Whole(shape)).extent) == scales;
}

absl::Status CheckWholeBlocks(DimsView shape, const Box& box) {
  if (box.Elements() == 0) return absl::OkStatus();
  for (size_t d = box.dimensions() - 2; d < box.dimensions(); ++d) {
    for (const int64_t cut : {box.offset[d], box.end(d)}) {
      if (cut % kFp8BlockSide == 0 || cut == shape[d]) continue;
      constexpr int64_t kMostSharesAdvised = 4096;
      const int64_t shares =
          MostEvenShares(shape[d], std::min(shape[d] / box.extent[d], kMostSharesAdvised));
      return WithAdvice(
          BlameCut(shape, box, d, cut),
          absl::StrFormat("Cut its %d %s at multiples of %d%s, or gather it before the push, or "
                          "leave it out of fp8",
                          shape[d], NameSide(box, d), kFp8BlockSide,
                          shares > 1 ? absl::StrFormat(", as %d equal shares would", shares) : ""));
    }
  }
  return absl::OkStatus();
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
  // A kernel counts blocks from a share's own first row. Who has all the scales must know better.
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
