#include "kernels/fp8_strip.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

// As in cast.cc, Highway only picks the instruction set, and the compiler vectorises.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp8_strip.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rdmad::HWY_NAMESPACE {
namespace {

template <typename Storage>
Storage ElementAt(const std::byte* row, int64_t column) {
  Storage bits = 0;
  std::memcpy(&bits, row + (column * sizeof(Storage)), sizeof(Storage));
  return bits;
}

using BlockMagnitudes = std::array<uint32_t, kFp8StripColumns / kFp8BlockSide>;

// Compares bits as integers: with the sign cleared, they sort as the floats do, with NaNs last.
template <typename From>
BlockMagnitudes FindLargest(const Fp8Op& strip) {
  using Storage = typename From::Storage;
  constexpr Storage kUnsigned = std::numeric_limits<Storage>::max() / 2;
  const int64_t columns = strip.columns;
  std::array<Storage, kFp8StripColumns> by_column;
  std::fill_n(by_column.begin(), strip.BlockColumns() * kFp8BlockSide, 0);
  for (int64_t row = 0; row < strip.rows; ++row) {
    const std::byte* HWY_RESTRICT source = strip.source + (row * strip.row_stride_bytes);
    for (int64_t i = 0; i < columns; ++i) {
      by_column[i] = std::max<Storage>(by_column[i], ElementAt<Storage>(source, i) & kUnsigned);
    }
  }
  BlockMagnitudes by_block = {};
  for (int64_t block = 0; block < strip.BlockColumns(); ++block) {
    Storage largest = 0;
    for (int64_t i = 0; i < kFp8BlockSide; ++i) {
      largest = std::max(largest, by_column[(block * kFp8BlockSide) + i]);
    }
    by_block[block] = From::ToF32(largest);
  }
  return by_block;
}

template <typename From>
void ScaleRun(const std::byte* HWY_RESTRICT source, std::byte* HWY_RESTRICT target, int64_t count,
              float scale) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t value = From::ToF32(ElementAt<typename From::Storage>(source, i));
    target[i] = static_cast<std::byte>(ToScaledE4M3(value, scale));
  }
}

template <typename From>
uint32_t QuantiseFrom(const Fp8Op& strip) {
  const BlockMagnitudes largest = FindLargest<From>(strip);
  std::array<float, std::tuple_size_v<BlockMagnitudes>> scales;
  scales.fill(strip.scale);
  if (strip.scales != nullptr) {
    std::ranges::transform(largest, scales.begin(), Fp8ScaleFor);
    std::memcpy(strip.scales, scales.data(), strip.BlockColumns() * sizeof(float));
  } else if (strip.given_scales != nullptr) {
    std::copy_n(strip.given_scales, strip.BlockColumns(), scales.begin());
  }
  if (strip.maxima != nullptr) std::copy_n(largest.begin(), strip.BlockColumns(), strip.maxima);
  for (int64_t row = 0; strip.target != nullptr && row < strip.rows; ++row) {
    const std::byte* source = strip.source + (row * strip.row_stride_bytes);
    std::byte* target = strip.target + (row * strip.target_stride_bytes);
    for (int64_t at = 0; at < strip.columns; at += kFp8BlockSide) {
      ScaleRun<From>(source + (at * sizeof(typename From::Storage)), target + at,
                     std::min(kFp8BlockSide, strip.columns - at), scales[at / kFp8BlockSide]);
    }
  }
  return std::ranges::max(largest);
}

[[maybe_unused]] uint32_t QuantiseAnyStrip(const Fp8Op& strip) {
  if (strip.from == DType::kF32) return QuantiseFrom<F32Bits>(strip);
  return strip.from == DType::kBF16 ? QuantiseFrom<BF16Bits>(strip) : QuantiseFrom<F16Bits>(strip);
}

}  // namespace
}  // namespace rdmad::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rdmad {

HWY_EXPORT(QuantiseAnyStrip);

uint32_t QuantiseStrip(const Fp8Op& strip) { return HWY_DYNAMIC_DISPATCH(QuantiseAnyStrip)(strip); }

}  // namespace rdmad
#endif
