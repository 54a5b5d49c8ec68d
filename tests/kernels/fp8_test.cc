#include "kernels/fp8.h"

#include <map>

#include "kernels/fp8_layout.h"
#include "tests/support/fp8_case.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

double ValueOfE4M3(int code) {
  const int exponent = code / 8;
  return exponent == 0 ? std::ldexp(code, -9) : std::ldexp(8 + (code % 8), exponent - 10);
}

// By search, with ties to the even code.
std::byte NearestE4M3(float value) {
  static const std::vector<double> midpoints = [] {
    std::vector<double> between(0x7e);
    for (int i = 0; i < 0x7e; ++i) between[i] = (ValueOfE4M3(i) + ValueOfE4M3(i + 1)) / 2;
    return between;
  }();
  const auto above = std::ranges::lower_bound(midpoints, std::abs(value));
  auto code = above - midpoints.begin();
  if (above != midpoints.end() && *above == std::abs(value)) code += code % 2;
  return static_cast<std::byte>(code + (std::signbit(value) ? 0x80 : 0));
}

float ValueIn(const Fp8Case& matrix, const Dims& at) {
  uint32_t bits = 0;
  std::memcpy(&bits, matrix.Find(at), DTypeBits(matrix.from) / 8);
  if (matrix.from == DType::kBF16) bits = BF16Bits::ToF32(bits);
  if (matrix.from == DType::kF16) bits = F16Bits::ToF32(bits);
  return std::bit_cast<float>(bits);
}

TEST(Fp8Test, EveryValueAroundEveryTieRoundsToTheNearest) {
  for (uint32_t upper = 0; upper <= std::bit_cast<uint32_t>(448.0F) >> 16U; ++upper) {
    for (const uint32_t lower : {0x0000U, 0x0001U, 0xFFFFU, 0x8000'0000U, 0x8000'0001U}) {
      const uint32_t bits = (upper << 16U) | lower;
      ASSERT_EQ(static_cast<std::byte>(ToScaledE4M3(bits, 1)),
                NearestE4M3(std::bit_cast<float>(bits)))
          << bits;
    }
  }
}

TEST(Fp8Test, StridedAndRaggedMatricesEqualTheObviousLoop) {
  ThreadPool threads("test", 2);
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    Fp8Case matrix = Fp8Case::Random(dice);
    const int64_t columns = matrix.source.box.extent[1];
    const auto block_of = [&](const Dims& at) {
      return (at[0] / 128 * ((columns + 127) / 128)) + (at[1] / 128);
    };
    std::map<int64_t, float> by_block;
    float largest = 0;
    ForEachIndex(matrix.source.box, [&](const Dims& at) {
      float& most = by_block[block_of(at)];
      most = std::max(most, std::abs(ValueIn(matrix, at)));
      largest = std::max(largest, most);
    });

    const float shared = dice.OneIn(3) ? largest / 448 : 0;
    std::vector<std::byte> expected = matrix.output;
    ForEachIndex(matrix.source.box, [&](const Dims& at) {
      const float own = std::max(by_block[block_of(at)], 1e-12F) / 448;
      expected[(at[0] * columns) + at[1]] =
          NearestE4M3(ValueIn(matrix, at) / (shared == 0 ? own : shared));
      if (shared == 0) std::memcpy(&expected[matrix.scales_at + (4 * block_of(at))], &own, 4);
    });
    const Fp8Op op = matrix.Plan(matrix.source.bytes.data(), matrix.output.data(), shared);
    ASSERT_EQ(RunFp8({op}, threads).front(), std::bit_cast<uint32_t>(largest)) << "seed " << seed;
    ASSERT_TRUE(matrix.output == expected) << "seed " << seed;
  }
}

TEST(Fp8Test, ACutBlockIsNamedWithAShardingThatWouldDo) {
  const Dims shape = {4, 1536, 300};
  EXPECT_TRUE(Succeeds(CheckWholeBlocks(shape, {{1, 128, 256}, {1, 256, 44}})));
  EXPECT_TRUE(Succeeds(CheckWholeBlocks(shape, {{1, 5, 7}, {0, 9, 9}})));
  EXPECT_TRUE(Fails(CheckWholeBlocks(shape, {{0, 0, 0}, {4, 192, 300}}), Code::kInvalidArgument,
                    {"rows 0:192", "block of rows 128:256", "as 6 equal shares"}));
  EXPECT_TRUE(Fails(CheckWholeBlocks(shape, {{0, 0, 290}, {4, 128, 10}}), Code::kInvalidArgument,
                    {"columns 290:300", "block of columns 256:300"}));
}

}  // namespace
}  // namespace rdmad::test
