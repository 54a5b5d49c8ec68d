// CURRENT: no byte of a destination is written twice.

#include "kernels/overlap.h"

#include <array>
#include <set>
#include <vector>

#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

struct PlacedView {
  Footprint Measure() const {
    static std::byte origin;  // Only addresses are compared.
    const Box box = Box::Whole(shape);
    Footprint footprint = Must(Footprint::Of(dtype, {&origin, box, strides}));
    footprint.start += offset_bytes;
    return footprint;
  }

  std::vector<int64_t> ListBytes() const {
    const Box box = Box::Whole(shape);
    const int64_t width = DTypeBits(dtype) / 8;
    std::vector<int64_t> bytes;
    ForEachIndex(box, [&](const Dims& index) {
      const int64_t first = offset_bytes + (PositionOf(index, box, strides) * width);
      for (int64_t i = 0; i < width; ++i) bytes.push_back(first + i);
    });
    return bytes;
  }

  DType dtype;
  int64_t offset_bytes;
  Dims shape;
  Dims strides;
};

std::optional<Overlap> Search(const std::vector<PlacedView>& views) {
  std::vector<Footprint> footprints;
  footprints.reserve(views.size());
  for (const PlacedView& view : views) footprints.push_back(view.Measure());
  return FindOverlap(footprints);
}

bool ShareAByte(const std::vector<PlacedView>& views) {
  std::set<int64_t> taken;
  for (const PlacedView& view : views) {
    for (const int64_t byte : view.ListBytes()) {
      if (!taken.insert(byte).second) return true;
    }
  }
  return false;
}

// Most strides are multiples of `pitch`, as those of one buffer's slices are.
PlacedView AnyView(Dice& dice, int64_t pitch) {
  PlacedView view = {std::array{DType::kU8, DType::kBF16, DType::kF32}[dice.Between(0, 2)],
                     dice.Between(0, 300)};
  for (int64_t d = dice.Between(0, 3); d > 0; --d) {
    view.shape.push_back(dice.Between(1, 4));
    view.strides.push_back(dice.OneIn(2) ? pitch * dice.Between(-3, 3) : dice.Between(-9, 9));
  }
  return view;
}

TEST(OverlapTest, AgreesWithMarkingEveryByte) {
  int refused = 0;
  int crowded = 0;
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    const int64_t pitch = dice.Between(2, 40);
    std::vector<PlacedView> views;  // It grows by each view that fits among the others.
    for (int tries = 0; tries < 24; ++tries) {
      views.push_back(AnyView(dice, pitch));
      const std::optional<Overlap> found = Search(views);
      ASSERT_EQ(found.has_value(), ShareAByte(views)) << "seed " << seed << ", try " << tries;
      if (!found) continue;
      ASSERT_TRUE(found->proved);
      std::vector<PlacedView> blamed = {views[found->first]};
      if (found->second != found->first) blamed.push_back(views[found->second]);
      ASSERT_TRUE(ShareAByte(blamed)) << "seed " << seed;
      views.pop_back();
      ++refused;
    }
    crowded += views.size() >= 8 ? 1 : 0;
  }
  EXPECT_GT(refused, 10'000);
  EXPECT_GT(crowded, 1000);
}

// Comparing each pair would use up the search's steps many times over.
TEST(OverlapTest, AHundredThousandTilesOfOneBufferAreToldApart) {
  constexpr int64_t kColumns = 8000;
  constexpr int64_t kRows = 1600;
  std::vector<PlacedView> tiles;
  for (int64_t row = 0; row < kRows; row += 16) {
    for (int64_t column = 0; column < kColumns; column += 8) {
      tiles.push_back({DType::kBF16,
                       2 * ((row * kColumns) + column),
                       {64, 16, 8},
                       {kRows * kColumns, kColumns, 1}});
    }
  }
  EXPECT_FALSE(Search(tiles));
  tiles[54'321].offset_bytes += 1;
  const std::optional<Overlap> found = Search(tiles);
  ASSERT_TRUE(found && found->proved);
  EXPECT_EQ(found->first, 54'321);
  EXPECT_EQ(found->second, 54'322);
}

TEST(OverlapTest, LongViewsAreNotWalked) {
  constexpr int64_t kCount = int64_t{1} << 40U;
  EXPECT_FALSE(Search({{DType::kU8, 0, {kCount}, {4}}, {DType::kU8, 1, {kCount}, {6}}}));
  const auto found = Search({{DType::kU8, 0, {kCount}, {4}}, {DType::kU8, 2, {kCount}, {6}}});
  EXPECT_TRUE(found && found->proved);
}

TEST(OverlapTest, ASubsetSumIsGivenUpOn) {
  Dice dice(1);
  std::vector<Footprint> puzzle(1);
  puzzle[0].run_bytes = 1;
  for (int64_t d = 0, stride = int64_t{1} << 50U; d < 40; ++d) {
    puzzle[0].axes.push_back({2, stride += dice.Between(1, int64_t{1} << 46U)});
  }
  const std::optional<Overlap> found = FindOverlap(puzzle);
  ASSERT_TRUE(found);
  EXPECT_FALSE(found->proved);
}

}  // namespace
}  // namespace rdmad::test
