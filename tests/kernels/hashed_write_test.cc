#include "kernels/hashed_write.h"

#include <gtest/gtest.h>

#include <list>

#include "kernels/checksum.h"
#include "kernels/delta.h"
#include "kernels/stream_rows.h"
#include "kernels/xxh3.h"
#include "tests/support/matchers.h"
#include "tests/support/strided_buffer.h"

namespace rdmad::test {
namespace {

using Bytes = std::vector<std::byte>;

TEST(HashedWriteTest, EveryBuildHashesWhatItWrites) {
  Dice dice(1);
  for (const Xxh3Build& build : SupportedXxh3Builds()) {
    for (const size_t rounds : {1, 2, 5, 64}) {
      const Bytes source = dice.Bytes((rounds * kXxh3RoundBytes) + 1);
      Bytes target(rounds * kXxh3RoundBytes);
      Xxh3Pass pass = {.target = target.data(), .rounds = rounds};
      build.advance(pass, &source[1], rounds / 2, /*next=*/0);
      build.advance(pass, &source[1 + (rounds / 2 * kXxh3RoundBytes)], rounds - (rounds / 2), 0);
      FinishStreaming();
      EXPECT_TRUE(std::ranges::equal(target, std::span(source).subspan(1)));
      EXPECT_EQ(pass.hash, build.hash(target.data(), target.size(), 0));
    }
  }
}

TEST(HashedWriteTest, ItIsACopyAndThenAChecksum) {
  ThreadPool pool("", 2);
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Bytes expected(4 * kMiB);
    Bytes actual(expected.size(), std::byte{0xAA});
    std::list<StridedBuffer> sources;
    std::vector<CopyOp> ops;
    uint64_t end = 0;
    for (int64_t count = dice.Between(1, 5); count > 0; --count) {
      const Cast cast =
          dice.OneIn(4) ? Cast{DType::kF32, DType::kBF16} : Cast{DType::kU8, DType::kU8};
      const Box box =
          Box::Whole(Dims{dice.Between(1, 30), dice.Between(1, dice.OneIn(2) ? 50 : 9000)});
      const View source = sources.emplace_back(dice, cast.from, box).view();
      const uint64_t start = RoundUp(end, kShardAlignmentBytes);
      RunCopy(Must(PlanCopy(cast, box, source, {&expected[start], box})));
      ops.push_back(Must(PlanCopy(cast, box, source, {&actual[start], box})));
      end = start + ops.back().TotalBytes();
    }
    std::vector<std::span<std::byte>> blocks;
    for (uint64_t at = 0; at < end; at += blocks.back().size()) {
      blocks.emplace_back(&actual[at], std::min<uint64_t>(16 * dice.Between(1, 12'000), end - at));
    }

    const std::vector<uint64_t> checksums = CopyAndChecksum(ops, blocks, pool);
    EXPECT_TRUE(std::equal(expected.data(), &expected[end], actual.data()));
    EXPECT_EQ(actual[end], std::byte{0xAA});
    for (size_t i = 0; i < blocks.size(); ++i) EXPECT_EQ(checksums[i], Checksum(blocks[i]));
  }
}

TEST(HashedWriteTest, ARebuildIsADeltaAndThenAChecksum) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Bytes base = dice.Bytes(dice.Between(1, 200'000));
    Bytes changed = base;
    for (int64_t count = dice.Between(0, dice.OneIn(2) ? 3 : 2000); count > 0; --count) {
      changed[dice.Between(0, std::ssize(base) - 1)] ^= std::byte{0x41};
    }
    Bytes room((4 * base.size()) + 8);
    const std::span<const std::byte> delta = EncodeDelta(base, changed, room).value();
    Bytes memory(base.size() + 1);
    const auto target = std::span(memory).subspan(dice.Between(0, 1), base.size());

    EXPECT_EQ(RebuildAndChecksum(base, delta, target), Checksum(changed));
    EXPECT_TRUE(std::ranges::equal(target, changed));
    if (delta.empty()) continue;
    EXPECT_EQ(RebuildAndChecksum(base, delta.first(delta.size() - 1), target), std::nullopt);
  }
}

}  // namespace
}  // namespace rdmad::test
