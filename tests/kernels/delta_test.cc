#include "kernels/delta.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

using Buffer = std::vector<std::byte>;

Buffer Noise(size_t size, std::mt19937_64& random) {
  Buffer bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

// Returns the delta's size, having checked that it rebuilds `changed`.
size_t RoundTrip(std::span<const std::byte> base, std::span<const std::byte> changed) {
  Buffer room((2 * base.size()) + 8);
  const std::span<std::byte> delta = EncodeDelta(base, changed, room).value();
  Buffer rebuilt(base.begin(), base.end());
  EXPECT_TRUE(ApplyDelta(delta, rebuilt));
  EXPECT_TRUE(std::ranges::equal(rebuilt, changed)) << base.size() << " bytes";
  return delta.size();
}

TEST(DeltaTest, RebuildsAnySizeAlignmentAndDensity) {
  Dice dice(1);
  std::mt19937_64& random = dice.engine();
  for (const size_t size : {1, 2, 3, 127, 128, 129, 511, 513, 8191, 8192, 8195, 100'001}) {
    for (const unsigned one_in : {1, 2, 50, 600, 20'000}) {
      const size_t shift = random() % 4;
      const Buffer base = Noise(size + shift, random);
      Buffer changed = base;
      for (std::byte& byte : changed) {
        if (random() % one_in == 0) byte ^= static_cast<std::byte>(1U << (random() % 8));
      }
      changed.back() ^= static_cast<std::byte>(random() % 2);
      RoundTrip(std::span(base).subspan(shift), std::span(changed).subspan(shift));
    }
  }
}

TEST(DeltaTest, ANudgeCostsTwoBytesAndAnyOtherChangeFour) {
  for (const uint16_t before : {0, 0x7FFF, 0xFFFF}) {
    for (int step = -130; step <= 130; ++step) {
      std::vector<uint16_t> base(200, before);
      std::vector<uint16_t> changed = base;
      changed[70] = static_cast<uint16_t>(before + step);
      const size_t cost = std::abs(step) < 128 ? 2 : 4;
      EXPECT_EQ(RoundTrip(std::as_bytes(std::span(base)), std::as_bytes(std::span(changed))),
                step == 0 ? 0 : cost);
    }
  }
}

TEST(DeltaTest, LongGapsCostTwoBytesForEach256Words) {
  for (const size_t word : {255, 256, 511, 512, 99'999}) {
    const Buffer base(200'000);
    Buffer changed = base;
    changed[2 * word] = std::byte{1};
    EXPECT_EQ(RoundTrip(base, changed), 2 + (word / 256 * 2));
  }
}

TEST(DeltaTest, GivesUpWithoutWritingBeyondItsRoom) {
  Dice dice(2);
  std::mt19937_64& random = dice.engine();
  const Buffer base = Noise(4096, random);
  const Buffer changed = Noise(4096, random);
  for (const size_t size : {0, 1, 3, 4, 5, 2048}) {
    Buffer room(size + 8, std::byte{7});
    EXPECT_FALSE(EncodeDelta(base, changed, std::span(room).first(size)));
    EXPECT_EQ(std::ranges::count(std::span(room).last(8), std::byte{7}), 8);
  }
}

TEST(DeltaTest, EncodesNothingOfADenseChange) {
  Dice dice(3);
  const Buffer base = Noise(100'000, dice.engine());
  const Buffer changed = Noise(base.size(), dice.engine());
  const Buffer blank(base.size() / 2);
  Buffer room = blank;
  EXPECT_FALSE(EncodeDelta(base, changed, room));
  EXPECT_TRUE(room == blank);
}

TEST(DeltaTest, ChangeInWholeRowsOrColumnsIsNotTakenForDense) {
  const std::vector<uint16_t> base(size_t{1} << 18U);
  for (size_t row_words = 8; row_words <= base.size(); row_words *= 2) {
    std::vector<uint16_t> changed = base;
    for (size_t i = 0; i < base.size(); ++i) changed[i] = i % row_words < row_words / 4 ? 1 : 0;
    Buffer room(base.size());  // Half of the bytes.
    EXPECT_TRUE(
        EncodeDelta(std::as_bytes(std::span(base)), std::as_bytes(std::span(changed)), room))
        << row_words;
  }
}

TEST(DeltaTest, RefusesRecordsThatAreCutShortOrReachBeyondTheEnd) {  // ALONE
  for (const std::vector<uint8_t>& delta : std::vector<std::vector<uint8_t>>{
           {0}, {0, 1, 0}, {0, 0x80}, {0, 0x80, 1}, {4, 1}, {3, 1, 0, 1}, {255, 0}}) {
    Buffer bytes(8);
    EXPECT_FALSE(ApplyDelta(std::as_bytes(std::span(delta)), bytes));
  }
}

}  // namespace
}  // namespace rdmad::test
