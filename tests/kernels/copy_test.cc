#include "kernels/copy.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "tests/support/matchers.h"
#include "tests/support/strided_buffer.h"

namespace rdmad::test {
namespace {

TEST(CopyTest, EqualsABitByBitReference) {
  ThreadPool pool("test", 2);
  int copied = 0;
  for (uint64_t seed = 0; seed < 20'000; ++seed) {
    Dice dice(seed);
    const DType dtype = dice.AnyDType();
    const Box whole = Box::Whole(dice.Shape(dtype));
    const StridedBuffer source(dice, dtype, dice.BoxIn(dtype, whole));
    const StridedBuffer target(dice, dtype, dice.OneIn(2) ? whole : dice.BoxIn(dtype, whole));
    const std::optional<Box> common = Intersect(source.box, target.box);
    if (!common) continue;
    const Box box = dice.BoxIn(dtype, *common);

    std::vector<std::byte> expected = target.bytes;
    ForEachIndex(box, [&](const Dims& index) {
      CopyElement(dtype, source.bytes.data(),
                  source.first + PositionOf(index, source.box, source.strides), expected.data(),
                  target.first + PositionOf(index, target.box, target.strides));
    });
    const CopyOp op = Must(PlanCopy(dtype, box, source.view(), target.view()));
    ASSERT_EQ(SidesAreEqual(op), target.bytes == expected) << "seed " << seed;
    if (dice.OneIn(2)) {
      RunCopy(op);
    } else {
      RunCopies({op}, pool);
    }
    ASSERT_EQ(target.bytes, expected) << "seed " << seed;
    ASSERT_TRUE(SidesAreEqual(op)) << "seed " << seed;
    copied += op.TotalBytes() > 0 ? 1 : 0;
  }
  EXPECT_GT(copied, 5000);
}

// Large enough for several threads and for streaming stores, with runs that straddle tasks.
TEST(CopyTest, LargeCopiesAreExactOnEveryInstructionSet) {
  constexpr int64_t kBytesEach = 5 * kMiB;
  const std::vector<int64_t> widths = {3, 511, 4099, kBytesEach};
  const std::vector<std::byte> random = Dice(1).Bytes(3 * kBytesEach);
  ThreadPool pool("test", 3);
  for (const int64_t instruction_set : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(instruction_set);
    std::vector<std::byte> target((widths.size() * kBytesEach) + 1);
    std::vector<std::byte> expected = target;
    std::vector<CopyOp> ops;
    int64_t start = 1;
    for (const int64_t width : widths) {
      const Box stored = Box::Whole({kBytesEach / width, width + 2});
      const Box box = {{0, 1}, {kBytesEach / width, width}};
      ops.push_back(Must(PlanCopy(DType::kU8, box, {const_cast<std::byte*>(random.data()), stored},
                                  {&target[start], box})));
      ops.emplace_back();  // Empty ones may come anywhere.
      for (int64_t row = 0; row < box.extent[0]; ++row, start += width) {
        std::memcpy(&expected[start], &random[(row * (width + 2)) + 1], width);
      }
    }
    RunCopies(ops, pool);
    EXPECT_EQ(std::memcmp(target.data(), expected.data(), target.size()), 0)
        << hwy::TargetName(instruction_set);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CopyTest, ADenseBoxIsOneRun) {
  const Box box = Box::Whole({4, 1, 5, 6});
  std::vector<std::byte> bytes(480);
  const CopyOp op = Must(PlanCopy(DType::kBF16, box, {bytes.data(), box}, {&bytes[240], box}));
  EXPECT_EQ(op.run_bytes, 240);
  EXPECT_TRUE(op.axes.empty());
}

TEST(CopyTest, PackedElementsAreNeverSplit) {
  const Box box = Box::Whole({2, 2});
  std::array<std::byte, 4> bytes = {};
  EXPECT_TRUE(Fails(PlanCopy(DType::kF4, box, {bytes.data(), box, {1, 2}}, {&bytes[2], box}),
                    Code::kInvalidArgument, {"F4"}));
  EXPECT_TRUE(
      Fails(CheckBox(DType::kF6E2M3, {8}, {{2}, {4}}), Code::kInvalidArgument, {"through a byte"}));
  EXPECT_TRUE(Succeeds(CheckBox(DType::kF4, {2, 3}, Box::Whole({2, 3}))));
}

TEST(BoxTest, ChecksCannotBeMadeToOverflow) {
  for (const Dims& shape : {Dims{INT64_MAX, 2}, Dims{1 << 30, 1 << 30, 1 << 4}, Dims{0, INT64_MAX},
                            Dims{-1}, Dims(65, 1)}) {
    EXPECT_TRUE(Fails(CheckShape(DType::kU8, shape), Code::kInvalidArgument)) << FormatShape(shape);
  }
  for (const Box& box : {Box{{INT64_MAX}, {2}}, Box{{2}, {INT64_MAX}}, Box{{INT64_MIN}, {1}},
                         Box{{1}, {-1}}, Box{{5}, {4}}, Box{{0, 0}, {1}}, Box{}}) {
    EXPECT_TRUE(Fails(CheckBox(DType::kU8, {8}, box), Code::kInvalidArgument, {"out of range"}));
  }
}

TEST(BoxTest, ChunksAreTorchs) {
  const std::vector<Interval> five_by_four = {Chunk(5, 4, 0), Chunk(5, 4, 1), Chunk(5, 4, 2),
                                              Chunk(5, 4, 3)};
  EXPECT_EQ(five_by_four, (std::vector<Interval>{{0, 2}, {2, 2}, {4, 1}, {5, 0}}));
  EXPECT_EQ(Chunk(0, 3, 1), (Interval{0, 0}));
}

}  // namespace
}  // namespace rdmad::test
