#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "common/thread_pool.h"
#include "common/units.h"
#include "kernels/copy.h"
#include "kernels/fp8_bits.h"

namespace rdmad {

// An op's given scales travel with it to a GPU, so their number is bounded.
inline constexpr int64_t kMostGivenScales = 512;

// Quantises one matrix to e4m3, in blocks that are counted from its first element.
struct Fp8Op {
  DType from = DType::kF32;  // Castable.
  const std::byte* source = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride_bytes = 0;
  int64_t column_stride_bytes = 0;

  std::byte* target = nullptr;  // Its rows are dense. If null, the source is only measured.
  int64_t target_stride_bytes = 0;

  // Gets each block's own scale, an fp32. If null, blocks take `given_scales`, or else `scale`.
  std::byte* scales = nullptr;
  int64_t scales_stride_bytes = 0;
  float scale = 0;

  // These two are in host memory, wherever the op runs, with an element for each block.
  const float* given_scales = nullptr;
  uint32_t* maxima = nullptr;  // Unless it is null, it gets the largest magnitudes, as fp32 bits.
  int64_t blocks_stride = 0;   // Of both, in elements.

  int64_t BlockRows() const { return (rows + kFp8BlockSide - 1) / kFp8BlockSide; }
  int64_t BlockColumns() const { return (columns + kFp8BlockSide - 1) / kFp8BlockSide; }

  // What lies from that element on, which must start a block, up to that many rows and columns.
  Fp8Op Part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const;

  // Makes it read `dense` instead, and returns the copy that must first fill that.
  CopyOp ReadThrough(std::byte* dense);
};

// The ops, with no targets yet, for each matrix of a strided array of two dimensions or more.
std::vector<Fp8Op> ListMatrices(DType from, const View& source);

// Runs on the pool and the calling thread. Returns the largest magnitude in each source, as fp32
// bits. If that is not finite, what was written for that op means nothing.
std::vector<uint32_t> RunFp8(absl::Span<const Fp8Op> ops, ThreadPool& pool);

}  // namespace rdmad
