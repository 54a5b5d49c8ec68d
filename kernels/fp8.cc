#include "kernels/fp8.h"

#include <algorithm>
#include <memory>

#include "kernels/fp8_strip.h"

namespace rdmad {
namespace {

// Rows that are not dense are gathered first, a block at a time so that they stay in the cache.
uint32_t RunStrip(const Fp8Op& strip) {
  if (strip.column_stride_bytes == DTypeBits(strip.from) / 8) return QuantiseStrip(strip);
  const auto dense =
      std::make_unique_for_overwrite<std::byte[]>(kFp8BlockSide * kFp8BlockSide * sizeof(float));
  uint32_t largest = 0;
  for (int64_t column = 0; column < strip.columns; column += kFp8BlockSide) {
    Fp8Op block = strip.Part(0, column, kFp8BlockSide, kFp8BlockSide);
    RunCopy(block.ReadThrough(dense.get()));
    largest = std::max(largest, QuantiseStrip(block));
  }
  return largest;
}

int64_t StripsAcross(const Fp8Op& op) {
  return (op.columns + kFp8StripColumns - 1) / kFp8StripColumns;
}

}  // namespace

Fp8Op Fp8Op::Part(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
  Fp8Op part = *this;
  part.rows = std::min(most_rows, rows - row);
  part.columns = std::min(most_columns, columns - column);
  part.source += (row * row_stride_bytes) + (column * column_stride_bytes);
  if (target != nullptr) part.target += (row * target_stride_bytes) + column;
  if (scales != nullptr) {
    part.scales += row / kFp8BlockSide * scales_stride_bytes;
    part.scales += column / kFp8BlockSide * sizeof(float);
  }
  const int64_t block = (row / kFp8BlockSide * blocks_stride) + (column / kFp8BlockSide);
  if (given_scales != nullptr) part.given_scales += block;
  if (maxima != nullptr) part.maxima += block;
  return part;
}

CopyOp Fp8Op::ReadThrough(std::byte* dense) {
  const int64_t element_bytes = DTypeBits(from) / 8;
  CopyOp copy = {source, dense, static_cast<uint64_t>(element_bytes)};
  if (column_stride_bytes == element_bytes) {
    copy.run_bytes *= static_cast<uint64_t>(columns);
  } else {
    copy.axes.push_back({columns, column_stride_bytes, element_bytes});
  }
  copy.axes.push_back({rows, row_stride_bytes, columns * element_bytes});
  source = dense;
  row_stride_bytes = columns * element_bytes;
  column_stride_bytes = element_bytes;
  return copy;
}

std::vector<Fp8Op> ListMatrices(DType from, const View& source) {
  const Dims& shape = source.box.extent;
  if (source.box.Elements() == 0) return {};
  Dims strides = source.strides.empty() ? DenseStrides(shape) : ToDims(source.strides);
  for (int64_t& stride : strides) stride *= DTypeBits(from) / 8;
  const size_t d = shape.size() - 2;
  std::vector<Fp8Op> ops(source.box.Elements() / shape[d] / shape[d + 1],
                         {from, source.data, shape[d], shape[d + 1], strides[d], strides[d + 1]});
  for (int64_t index = 0; Fp8Op & op : ops) {
    int64_t rest = index++;
    for (size_t outer = d; outer-- > 0; rest /= shape[outer]) {
      op.source += rest % shape[outer] * strides[outer];
    }
  }
  return ops;
}

std::vector<uint32_t> RunFp8(absl::Span<const Fp8Op> ops, ThreadPool& pool) {
  std::vector<size_t> starts = {0};  // The index of each op's first strip.
  for (const Fp8Op& op : ops) starts.push_back(starts.back() + (op.BlockRows() * StripsAcross(op)));
  std::vector<uint32_t> by_strip(starts.back());
  pool.ParallelFor(by_strip.size(), [&](size_t task) {
    const size_t i = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    const auto strip = static_cast<int64_t>(task - starts[i]);
    const int64_t across = StripsAcross(ops[i]);
    by_strip[task] =
        RunStrip(ops[i].Part(strip / across * kFp8BlockSide, strip % across * kFp8StripColumns,
                             kFp8BlockSide, kFp8StripColumns));
  });
  std::vector<uint32_t> largest(ops.size());
  for (size_t i = 0; i < ops.size(); ++i) {
    for (size_t task = starts[i]; task < starts[i + 1]; ++task) {
      largest[i] = std::max(largest[i], by_strip[task]);
    }
  }
  return largest;
}

}  // namespace rdmad
