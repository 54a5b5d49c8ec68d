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

// An op's `given_scales` are copied into the GPU's launch table, so their number is limited.
inline constexpr int64_t kMostGivenScales = 512;

// Quantises one matrix to e4m3, in blocks that are counted from its first element.
struct Fp8Op {
  DType from = DType::kF32;  // F32, BF16 or F16.
  const std::byte* source = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride_bytes = 0;
  int64_t column_stride_bytes = 0;

  std::byte* target = nullptr;  // Its rows are dense. If null, the source is only measured.
  int64_t target_stride_bytes = 0;

  // If not null, each block's scale is computed and written here as fp32. Otherwise blocks use
  // `given_scales`, or else `scale`.
  std::byte* scales = nullptr;
  int64_t scales_stride_bytes = 0;
  float scale = 0;

  // `given_scales` and `maxima` are in host memory, even for a GPU op, with one element per block.
  const float* given_scales = nullptr;

  // If not null, receives each block's largest magnitude, as fp32 bits.
  uint32_t* maxima = nullptr;

  int64_t blocks_stride = 0;  // The row stride of those two arrays, in elements.

  int64_t BlockRows() const { return (rows + kFp8BlockSide - 1) / kFp8BlockSide; }
  int64_t BlockColumns() const { return (columns + kFp8BlockSide - 1) / kFp8BlockSide; }

  // Returns the op for the submatrix at (`row`, `column`), which must be the start of a block.
  Fp8Op Part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const;

  // Points the op's source at `dense`, and returns the copy that must first fill `dense`.
  CopyOp ReadThrough(std::byte* dense);
};

// Returns an op, with no target yet, for each matrix of a strided array of two or more dimensions.
std::vector<Fp8Op> ListMatrices(DType from, const View& source);

// Runs on the pool and the calling thread. Returns the largest magnitude in each op's source, as
// fp32 bits. If that is not finite, the op's output is garbage.
std::vector<uint32_t> RunFp8(absl::Span<const Fp8Op> ops, ThreadPool& pool);

}  // namespace rdmad
