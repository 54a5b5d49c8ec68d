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

TEST(Fp8Test, MeasuredMaximaGivenBackAsScalesMakeTheSameValues) {
  ThreadPool threads("test", 2);
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Dice dice(seed);
    Fp8Case matrix = Fp8Case::Random(dice);
    std::vector<std::byte> in_two_passes = matrix.output;
    Fp8Op op = matrix.Plan(matrix.source.bytes.data(), matrix.output.data());
    op.blocks_stride = op.BlockColumns() + 1;
    std::vector<uint32_t> maxima(op.BlockRows() * op.blocks_stride);
    op.maxima = maxima.data();
    RunFp8({op}, threads);

    std::vector<float> scales(maxima.size());
    std::ranges::transform(maxima, scales.begin(), Fp8ScaleFor);
    op.target = in_two_passes.data();
    op.scales = nullptr;
    op.given_scales = scales.data();
    RunFp8({op}, threads);
    ASSERT_EQ(std::memcmp(op.target, matrix.output.data(), op.rows * op.columns), 0) << seed;
  }
}

// Whether, on side `d`, the box holds all of each block that it touches.
bool HasWholeBlocks(DimsView shape, const Box& box, size_t d) {
  return box.offset[d] % 128 == 0 && (box.end(d) % 128 == 0 || box.end(d) == shape[d]);
}

TEST(Fp8Test, WholeAndCutBlocksTileABox) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Dims shape = {dice.Between(1, 4), dice.Between(1, 700), 64 * dice.Between(1, 12)};
    const Box box = dice.BoxIn(DType::kU8, Box::Whole(shape));
    const int64_t most_blocks = dice.Between(1, 8);
    std::vector<Box> parts = ListCutBlocks(shape, box, most_blocks);
    for (const Box& part : parts) {
      const Box blocks = BlocksOf(part);
      ASSERT_LE(blocks.Elements(), most_blocks);
      ASSERT_FALSE(HasWholeBlocks(shape, part, 1) && HasWholeBlocks(shape, part, 2));
      for (const size_t d : {1, 2})
        ASSERT_TRUE(HasWholeBlocks(shape, part, d) || blocks.extent[d] == 1);
    }
    if (const std::optional<Box> whole = FindWholeBlocks(shape, box)) {
      ASSERT_TRUE(HasWholeBlocks(shape, *whole, 1) && HasWholeBlocks(shape, *whole, 2));
      parts.push_back(*whole);
    }
    int64_t elements = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      ASSERT_TRUE(box.Contains(parts[i]));
      for (size_t j = 0; j < i; ++j) ASSERT_FALSE(Intersect(parts[i], parts[j]));
      elements += parts[i].Elements();
    }
    ASSERT_EQ(elements, box.Elements());
  }
}

}  // namespace
}  // namespace rdmad::test
