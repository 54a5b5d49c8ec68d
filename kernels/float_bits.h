#pragma once

// Conversions among fp32, bf16 and fp16, on their bits. They round to nearest even, as torch does,
// and give the same result whether or not the thread flushes denormals. A NaN stays a NaN. They
// have no branches, so that loops over them vectorise.

#include <bit>
#include <cstdint>

#include "kernels/host_device.h"

namespace rdmad {

struct F32Bits {
  using Storage = uint32_t;
  RDMAD_HOST_DEVICE static uint32_t ToF32(uint32_t bits) { return bits; }
  RDMAD_HOST_DEVICE static uint32_t FromF32(uint32_t bits) { return bits; }

  static constexpr uint32_t kMagnitude = 0x7fff'ffff;
  static constexpr uint32_t kInfinity = 0x7f80'0000;
};

// Drops the low `count` bits, rounding to nearest even. A carry correctly runs into the exponent.
RDMAD_HOST_DEVICE uint32_t ShiftRoundingToEven(uint32_t bits, uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

struct BF16Bits {
  using Storage = uint16_t;
  RDMAD_HOST_DEVICE static uint32_t ToF32(uint32_t bits) { return bits << 16U; }
  RDMAD_HOST_DEVICE static uint32_t FromF32(uint32_t bits) {
    const bool is_nan = (bits & F32Bits::kMagnitude) > F32Bits::kInfinity;
    return is_nan ? (bits >> 16U) | kQuiet : ShiftRoundingToEven(bits, 16);
  }

  static constexpr uint32_t kQuiet = 0x0040;
};

struct F16Bits {
  using Storage = uint16_t;

  RDMAD_HOST_DEVICE static uint32_t ToF32(uint32_t bits) {
    const uint32_t magnitude = bits & ~kSign;
    const uint32_t normal = (magnitude << kExtraBits) + kExtraBias;
    const auto subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(kOneHalf | magnitude) - 0.5F);
    uint32_t result = Choose(magnitude < kLeastNormal, subnormal, normal);
    result = Choose(magnitude >= kInfinity, normal | F32Bits::kInfinity, result);
    return result | ((bits & kSign) << 16U);
  }

  RDMAD_HOST_DEVICE static uint32_t FromF32(uint32_t bits) {
    const uint32_t magnitude = bits & F32Bits::kMagnitude;
    const uint32_t normal = ShiftRoundingToEven(magnitude - kExtraBias, kExtraBits);
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - kOneHalf;
    uint32_t result = Choose(normal < kInfinity, normal, kInfinity);
    result = Choose(magnitude < (kLeastNormal << kExtraBits) + kExtraBias, subnormal, result);
    result = Choose(magnitude > F32Bits::kInfinity, kQuietNan, result);
    return result | ((bits >> 16U) & kSign);
  }

  // A branch-free select. Given a ternary, the compiler would branch around the floating-point
  // arithmetic.
  RDMAD_HOST_DEVICE static uint32_t Choose(bool condition, uint32_t if_true, uint32_t if_false) {
    const uint32_t mask = 0U - static_cast<uint32_t>(condition);
    return (if_true & mask) | (if_false & ~mask);
  }

  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kQuietNan = 0x7e00;
  static constexpr uint32_t kLeastNormal = 0x0400;

  // How many more mantissa bits, and how much more exponent bias, fp32 has than fp16.
  static constexpr uint32_t kExtraBits = 13;
  static constexpr uint32_t kExtraBias = (127U - 15U) << 23U;

  // 0.5 as fp32. Its last bit is worth 2^-24, as is the last bit of a subnormal fp16.
  static constexpr uint32_t kOneHalf = 0x3f00'0000;
};

}  // namespace rdmad
