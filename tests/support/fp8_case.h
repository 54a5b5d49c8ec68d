#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/fp8.h"
#include "tests/support/strided_buffer.h"

namespace rdmad::test {

// A random matrix in any layout, whose blocks differ in magnitude, and room for its results.
struct Fp8Case {
  Fp8Case(Dice& dice, DType type, const Dims& shape)
      : from(type), source(dice, type, Box::Whole(shape)) {
    const int64_t step = dice.Between(1, 5);
    ForEachIndex(source.box, [&](const Dims& at) {
      const int64_t block = (at[0] / kFp8BlockSide) + (2 * (at[1] / kFp8BlockSide));
      const auto exponent = static_cast<int>(-(block * step % 9) - dice.Between(6, 24));
      const float value = std::ldexp(static_cast<float>(dice.Between(-1e6, 1e6)), exponent);
      auto bits = std::bit_cast<uint32_t>(value);
      if (from == DType::kBF16) bits = BF16Bits::FromF32(bits);
      if (from == DType::kF16) bits = F16Bits::FromF32(bits);
      std::memcpy(Find(at), &bits, DTypeBits(from) / 8);
    });
    const Fp8Op op = ListMatrices(from, source.view()).front();
    scales_at = RoundUp(source.box.Elements() + 1, sizeof(float));
    output = dice.Bytes(scales_at + ((op.BlockRows() * op.BlockColumns() + 1) * sizeof(float)));
  }

  // Often with rows of whole vectors, and often ragged.
  static Fp8Case Random(Dice& dice) {
    const auto size = [&] {
      return dice.OneIn(2) ? 64 * dice.Between(1, 5) : dice.Between(1, 300);
    };
    const DType half = dice.OneIn(2) ? DType::kBF16 : DType::kF16;
    const DType type = dice.OneIn(3) ? DType::kF32 : half;
    return {dice, type, {size(), dice.OneIn(20) ? dice.Between(2000, 4500) : size()}};
  }

  std::byte* Find(const Dims& at) const {
    return source.data + (PositionOf(at, source.box, source.strides) * (DTypeBits(from) / 8));
  }

  // For copies of `source.bytes` and of `output`. With no `scale`, each block gets its own.
  Fp8Op Plan(const std::byte* bytes, std::byte* out, float scale = 0) const {
    Fp8Op op = ListMatrices(from, source.view()).front();
    op.source = bytes + (source.data - source.bytes.data());
    op.target = out;
    op.target_stride_bytes = op.columns;
    op.scales = scale == 0 ? out + scales_at : nullptr;
    op.scales_stride_bytes = op.BlockColumns() * int64_t{sizeof(float)};
    op.scale = scale;
    return op;
  }

  DType from;
  StridedBuffer source;
  std::vector<std::byte> output;  // The values, then the scales, each with spare bytes after it.
  size_t scales_at = 0;
};

}  // namespace rdmad::test
