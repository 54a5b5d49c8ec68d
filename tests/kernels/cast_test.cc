#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "kernels/copy.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

// An IEEE format, worked through in doubles, which hold all of its values exactly.
struct Format {
  DType dtype;
  int exponent_bits;
  int mantissa_bits;

  size_t bytes() const { return DTypeBits(dtype) / 8; }
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  double Read(const std::byte* element) const {
    uint32_t bits = 0;
    std::memcpy(&bits, element, bytes());
    const uint32_t mantissa = bits % (1U << mantissa_bits);
    const int exponent = static_cast<int>((bits >> mantissa_bits) % (1U << exponent_bits));
    const double sign = bits >> (exponent_bits + mantissa_bits) == 0 ? 1 : -1;
    if (exponent == (1 << exponent_bits) - 1) return mantissa == 0 ? sign * HUGE_VAL : NAN;
    const double digits = exponent == 0 ? mantissa : mantissa + (1U << mantissa_bits);
    return sign * std::ldexp(digits, std::max(exponent, 1) - 1 + least_exponent() - mantissa_bits);
  }

  double Round(double value) const {
    if (!std::isfinite(value) || value == 0) return value;
    const int last_digit = std::max(std::ilogb(value), least_exponent()) - mantissa_bits;
    const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_digit)), last_digit);
    const bool fits = std::abs(rounded) < std::ldexp(1, 2 - least_exponent());
    return fits ? rounded : std::copysign(HUGE_VAL, value);
  }
};

constexpr std::array kFormats = {Format{DType::kF32, 8, 23}, Format{DType::kBF16, 8, 7},
                                 Format{DType::kF16, 5, 10}};

bool IsCastOf(const Format& to, const std::byte* got, const Format& from, const std::byte* given) {
  const double expected = to.Round(from.Read(given));
  const double actual = to.Read(got);
  return std::isnan(expected)
             ? std::isnan(actual)
             : std::bit_cast<uint64_t>(actual) == std::bit_cast<uint64_t>(expected);
}

// Read as 16-bit elements it has them all. Read as fp32, it has each on and beside every tie.
std::vector<uint32_t> HardCases() {
  std::vector<uint32_t> words;
  for (uint32_t high = 0; high <= UINT16_MAX; ++high) {
    for (const uint32_t low : {0x0, 0x1, 0x0fff, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7fff,
                               0x8000, 0x8001, 0xefff, 0xf000, 0xffff}) {
      words.push_back(high << 16U | low);
    }
  }
  return words;
}

TEST(CastTest, RoundsToNearestEvenOnEveryInstructionSet) {
  std::vector<uint32_t> words = HardCases();
  const std::span<std::byte> source = std::as_writable_bytes(std::span(words));
  ThreadPool pool("test", 2);
  for (const int64_t instruction_set : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(instruction_set);
    for (const Format& from : kFormats) {
      for (const Format& to : kFormats) {
        const size_t count = source.size() / from.bytes();
        const Box box = Box::Whole({static_cast<int64_t>(count)});
        // The byte in front makes the target unaligned, and makes tasks end inside elements.
        std::vector<std::byte> target(1 + (count * to.bytes()));
        RunCopies({CopyOp{source.data(), target.data(), 1},
                   Must(PlanCopy(Cast{from.dtype, to.dtype}, box, {source.data(), box},
                                 {&target[1], box}))},
                  pool);
        size_t i = 0;
        while (i < count &&
               IsCastOf(to, &target[1 + (i * to.bytes())], from, &source[i * from.bytes()]))
          ++i;
        EXPECT_EQ(i, count) << DTypeName(from.dtype) << " to " << DTypeName(to.dtype) << " on "
                            << hwy::TargetName(instruction_set);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(CastTest, FollowsStrides) {
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    const Format& from = kFormats[dice.Between(0, 2)];
    const Format& to = kFormats[dice.Between(0, 2)];
    const Box whole = Box::Whole(dice.Shape(from.dtype));
    const Box box = dice.BoxIn(from.dtype, whole);
    Dims strides = DenseStrides(whole.extent);
    if (dice.OneIn(2)) {  // Column-major.
      std::exclusive_scan(whole.extent.begin(), whole.extent.end(), strides.begin(), int64_t{1},
                          std::multiplies());
    }
    std::vector<std::byte> source = dice.Bytes(ByteCount(from.dtype, whole));
    std::vector<std::byte> target(ByteCount(to.dtype, box));
    RunCopy(Must(PlanCopy(Cast{from.dtype, to.dtype}, box, {source.data(), whole, strides},
                          {target.data(), box})));
    ForEachIndex(box, [&](const Dims& index) {
      ASSERT_TRUE(IsCastOf(to,
                           &target[PositionOf(index, box, DenseStrides(box.extent)) * to.bytes()],
                           from, &source[PositionOf(index, whole, strides) * from.bytes()]))
          << "seed " << seed;
    });
  }
}

}  // namespace
}  // namespace rdmad::test
