#pragma once

// The FP8 kernel: one thread block quantises one 128 x 128 block of a matrix. It reads the block
// once for its largest magnitude, and again, from the cache, to scale it.

#include <array>
#include <cstdint>

#include "kernels/fp8_bits.h"
#include "kernels/gpu/chunks.h"

namespace rdmad::gpu {

struct Fp8SharedMemory {
  std::array<uint32_t, kBlockThreads> largest;
};

template <typename Memory>
class Fp8Block {
 public:
  // `index` counts from the launch's first block.
  RDMAD_HOST_DEVICE Fp8Block(Memory& memory, const Launch& launch, uint32_t index,
                             Fp8SharedMemory& shared)
      : memory_(memory),
        shared_(shared),
        result_(launch.hashes + (index * sizeof(uint64_t))),
        entry_(FindEntry<Fp8Entry>(memory, launch.table, launch.entry_count,
                                   launch.first_block + index)) {
    const uint64_t block = launch.first_block + index - entry_.first_block;
    const uint64_t across = (entry_.columns + kSide - 1) / kSide;
    first_row_ = block / across * kSide;
    first_column_ = block % across * kSide;
    given_scale_ = entry_.given_scales == 0
                       ? entry_.scale
                       : memory.template Load<float>(launch.table + entry_.given_scales +
                                                     (block * sizeof(float)));
  }

  // `all` is as in Block::Run.
  template <typename All>
  RDMAD_HOST_DEVICE void Run(All all) const {
    if (entry_.from == Format::kF32) return RunAs<F32Bits>(all);
    entry_.from == Format::kBF16 ? RunAs<BF16Bits>(all) : RunAs<F16Bits>(all);
  }

 private:
  static constexpr uint64_t kSide = kFp8BlockSide;

  // Each thread takes 16 adjacent elements of a row, which make one chunk of the target.
  static constexpr uint32_t kRowThreads = kSide / kChunkBytes;
  using Values = std::array<uint32_t, kChunkBytes>;

  template <typename From, typename All>
  RDMAD_HOST_DEVICE void RunAs(All all) const {
    all([&](uint32_t thread) { shared_.largest[thread] = Measure<From>(thread); });
    all([&](uint32_t thread) {
      uint32_t largest = 0;
      for (const uint32_t found : shared_.largest) largest = found > largest ? found : largest;
      const float scale = entry_.scales == 0 ? given_scale_ : Fp8ScaleFor(largest);
      if (thread == 0) Report(largest, scale);
      if (entry_.target != 0) Quantise<From>(thread, scale);
    });
  }

  // Calls `visit(row, column, values)` for each of the thread's chunks.
  template <typename From, typename Visit>
  RDMAD_HOST_DEVICE void ForEachChunk(uint32_t thread, Visit visit) const {
    const uint64_t column = first_column_ + (thread % kRowThreads * kChunkBytes);
    const uint64_t end = first_row_ + kSide < entry_.rows ? first_row_ + kSide : entry_.rows;
    if (column >= entry_.columns) return;
    RDMAD_NO_UNROLL
    for (uint64_t row = first_row_ + (thread / kRowThreads); row < end;
         row += kBlockThreads / kRowThreads) {
      visit(row, column, Load<From>(row, column));
    }
  }

  // Loads 16 elements as fp32 bits, with zeros beyond the row's end. Unsigned wrap-around gives the
  // right address for a negative stride.
  template <typename From>
  RDMAD_HOST_DEVICE Values Load(uint64_t row, uint64_t column) const {
    using Source = typename From::Storage;
    const auto step = static_cast<uint64_t>(entry_.column_stride_bytes);
    const uint64_t address =
        entry_.source + (row * static_cast<uint64_t>(entry_.row_stride_bytes)) + (column * step);
    Values values = {};
    if (step == sizeof(Source) && IsWholeChunk(address, column)) {
      const auto loaded = memory_.template Load<Words<kChunkBytes * sizeof(Source)>>(address);
      RDMAD_UNROLL
      for (uint64_t i = 0; i < kChunkBytes; ++i) {
        const uint64_t at = i * sizeof(Source);
        values[i] = From::ToF32(static_cast<Source>(loaded.words[at / 8] >> (at % 8 * 8)));
      }
      return values;
    }
    RDMAD_UNROLL
    for (uint64_t i = 0; i < kChunkBytes; ++i) {
      if (column + i >= entry_.columns) continue;
      values[i] = From::ToF32(memory_.template Load<Source>(address + (i * step)));
    }
    return values;
  }

  template <typename From>
  RDMAD_HOST_DEVICE uint32_t Measure(uint32_t thread) const {
    uint32_t largest = 0;
    ForEachChunk<From>(thread, [&](uint64_t /*row*/, uint64_t /*column*/, const Values& values) {
      RDMAD_UNROLL
      for (uint64_t i = 0; i < kChunkBytes; ++i) {
        const uint32_t magnitude = values[i] & F32Bits::kMagnitude;
        largest = magnitude > largest ? magnitude : largest;
      }
    });
    return largest;
  }

  template <typename From>
  RDMAD_HOST_DEVICE void Quantise(uint32_t thread, float scale) const {
    ForEachChunk<From>(thread, [&](uint64_t row, uint64_t column, const Values& values) {
      Chunk chunk = {};
      RDMAD_UNROLL
      for (uint64_t i = 0; i < kChunkBytes; ++i) {
        chunk.words[i / 8] |= uint64_t{ToScaledE4M3(values[i], scale)} << (i % 8 * 8);
      }
      const uint64_t address = entry_.target + (row * entry_.target_stride_bytes) + column;
      if (IsWholeChunk(address, column)) return memory_.Store(address, chunk);
      RDMAD_UNROLL
      for (uint64_t i = 0; i < kChunkBytes; ++i) {
        if (column + i >= entry_.columns) continue;
        memory_.Store(address + i, static_cast<uint8_t>(chunk.words[i / 8] >> (i % 8 * 8)));
      }
    });
  }

  RDMAD_HOST_DEVICE bool IsWholeChunk(uint64_t address, uint64_t column) const {
    return address % kChunkBytes == 0 && column + kChunkBytes <= entry_.columns;
  }

  RDMAD_HOST_DEVICE void Report(uint32_t largest, float scale) const {
    memory_.Store(result_, uint64_t{largest});
    if (entry_.scales == 0) return;
    const uint64_t row = entry_.scales + (first_row_ / kSide * entry_.scales_stride_bytes);
    memory_.Store(row + (first_column_ / kSide * sizeof(float)), scale);
  }

  Memory& memory_;
  Fp8SharedMemory& shared_;
  const uint64_t result_;
  const Fp8Entry entry_;
  uint64_t first_row_ = 0;
  uint64_t first_column_ = 0;
  float given_scale_ = 0;
};

}  // namespace rdmad::gpu
