#include "kernels/checksum.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/xxh3.h"
#include "tests/support/random_boxes.h"

#define XXH_INLINE_ALL
#define XXH_VECTOR 0  // The library's plain C, as the reference.
#include <xxhash.h>

namespace rdmad::test {
namespace {

// Version 1, as checksum.h words it.
uint64_t NaiveChecksum(std::span<const std::byte> data) {
  std::vector<uint64_t> hashes;
  for (size_t start = 0; start < data.size(); start += 65'536) {
    const auto given = data.subspan(start, std::min<size_t>(65'536, data.size() - start));
    std::vector<std::byte> block(given.begin(), given.end());
    block.resize(RoundUp(block.size(), 1024));
    hashes.push_back(XXH3_64bits(block.data(), block.size()));
  }
  return XXH3_64bits_withSeed(hashes.data(), 8 * hashes.size(), data.size());
}

TEST(ChecksumTest, EqualsTheReferenceOnAnyThreadsAndInstructionSet) {
  Dice dice(1);
  const std::vector<std::byte> bytes = dice.Bytes(5 * kMiB);
  ThreadPool pool("test", 3);
  std::vector<int64_t> sizes = {0, 1, 240, 241, 65'535, 65'536, 65'537, 2 * kMiB, (2 * kMiB) + 1};
  for (int i = 0; i < 30; ++i) sizes.push_back(dice.Between(0, int64_t{1} << dice.Between(1, 22)));
  for (const int64_t size : sizes) {
    SCOPED_TRACE(size);
    const auto data = std::span(bytes).subspan(dice.Between(0, 63), size);
    const uint64_t expected = NaiveChecksum(data);
    EXPECT_EQ(Checksum(data), expected);
    EXPECT_EQ(Checksum(data, pool), expected);
    for (const Xxh3Build& build : SupportedXxh3Builds()) {
      EXPECT_EQ(build.hash(data.data(), data.size(), 7),
                XXH3_64bits_withSeed(data.data(), data.size(), 7));
    }
  }
}

TEST(ChecksumTest, DependsOnEveryBitAndOnPosition) {  // CHECKED
  Dice dice(2);
  std::vector<std::byte> bytes = dice.Bytes(3 * kChecksumBlockBytes);
  const uint64_t original = Checksum(bytes);
  for (int i = 0; i < 500; ++i) {
    std::byte& victim = bytes[dice.Between(0, std::ssize(bytes) - 1)];
    victim ^= std::byte{1} << (i % 8);
    ASSERT_NE(Checksum(bytes), original);
    victim ^= std::byte{1} << (i % 8);
  }
  std::ranges::rotate(bytes, bytes.begin() + kChecksumBlockBytes);
  EXPECT_NE(Checksum(bytes), original);
}

}  // namespace
}  // namespace rdmad::test
