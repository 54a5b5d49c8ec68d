#pragma once

// The arithmetic of FP8 weights, on fp32 bits, for the CPU and the GPU alike:
//
//   scale = max(largest magnitude, 1e-12) / 448
//   stored = e4m3(value / scale), rounded to nearest even
//
// The floor keeps a scale normal, so the result does not depend on whether denormals are flushed.

#include <bit>
#include <cstdint>

#include "kernels/float_bits.h"

namespace rdmad {

inline constexpr int64_t kFp8BlockSide = 128;

// `largest` is a block's largest magnitude, as fp32 bits.
RDMAD_HOST_DEVICE float Fp8ScaleFor(uint32_t largest) {
  constexpr auto kFloor = std::bit_cast<uint32_t>(1e-12F);
  return std::bit_cast<float>(largest < kFloor ? kFloor : largest) / 448.0F;
}

// Requires |value / scale| < 464, which holds for a finite scale from Fp8ScaleFor.
RDMAD_HOST_DEVICE uint32_t ToScaledE4M3(uint32_t value, float scale) {
  constexpr uint32_t kExtraBits = 20;
  constexpr uint32_t kExtraBias = (127U - 7U) << 23U;
  constexpr uint32_t kLeastNormal = kExtraBias + (1U << 23U);
  constexpr float kRounder = 16'384.0F;  // Its last bit is worth 2^-9, as a subnormal e4m3's is.

  const float quotient = std::bit_cast<float>(value & F32Bits::kMagnitude) / scale;
  const auto magnitude = std::bit_cast<uint32_t>(quotient);
  const uint32_t normal = ShiftRoundingToEven(magnitude - kExtraBias, kExtraBits);
  const uint32_t subnormal = std::bit_cast<uint32_t>(quotient + kRounder);
  const uint32_t rounded = F16Bits::Choose(magnitude < kLeastNormal, subnormal, normal);
  return (rounded & 0x7fU) | ((value >> 24U) & 0x80U);
}

}  // namespace rdmad
