// The CPU kernels on one thread, beside memcpy, on buffers far larger than the cache.

#include <benchmark/benchmark.h>

#include <cstring>
#include <random>
#include <vector>

#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/delta.h"
#include "kernels/fp8.h"
#include "kernels/xxh3.h"

namespace rdmad::test {
namespace {

constexpr int64_t kBytes = 256 * kMiB;

template <typename Work>
void Measure(benchmark::State& state, Work work) {
  std::vector<std::byte> source(2 * kBytes, std::byte{1});
  std::vector<std::byte> target(kBytes);
  for ([[maybe_unused]] auto iteration : state) {
    work(source.data(), target.data());
    benchmark::ClobberMemory();
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
}

void Memcpy(benchmark::State& state) {
  Measure(state, [](std::byte* source, std::byte* target) { std::memcpy(target, source, kBytes); });
}
BENCHMARK(Memcpy);

// The left half of a matrix, as when rows are resharded to columns.
void CopyRunsOf(benchmark::State& state, bool streaming) {
  ThreadPool no_threads("", 0);
  const Box half = Box::Whole({kBytes / state.range(0), state.range(0)});
  const Box whole = Box::Whole({half.extent[0], 2 * half.extent[1]});
  Measure(state, [&](std::byte* source, std::byte* target) {
    const CopyOp op = PlanCopy(DType::kU8, half, {source, whole}, {target, half}).value();
    if (streaming) {
      RunCopies({op}, no_threads);
    } else {
      RunCopy(op);
    }
  });
}
BENCHMARK_CAPTURE(CopyRunsOf, streaming, true)->Arg(2048)->Arg(2 * kMiB);
BENCHMARK_CAPTURE(CopyRunsOf, cached, false)->Arg(2048)->Arg(2 * kMiB);

// Bytes are counted as read.
void CastFromF32(benchmark::State& state, DType to) {
  const Box box = Box::Whole({kBytes / 4});
  Measure(state, [&](std::byte* source, std::byte* target) {
    RunCopy(PlanCopy(Cast{DType::kF32, to}, box, {source, box}, {target, box}).value());
  });
}
BENCHMARK_CAPTURE(CastFromF32, bf16, DType::kBF16);
BENCHMARK_CAPTURE(CastFromF32, fp16, DType::kF16);

// With block scales, in rows of 4096. Bytes are counted as read.
void Fp8From(benchmark::State& state, DType from) {
  constexpr int64_t kColumns = 4096;
  ThreadPool no_threads("", 0);
  const Box box = Box::Whole({kBytes * 8 / DTypeBits(from) / kColumns, kColumns});
  Measure(state, [&](std::byte* source, std::byte* target) {
    Fp8Op op = ListMatrices(from, {source, box}).front();
    op.target = target;
    op.target_stride_bytes = kColumns;
    op.scales = target + box.Elements();
    op.scales_stride_bytes = op.BlockColumns() * int64_t{sizeof(float)};
    RunFp8({op}, no_threads);
  });
}
BENCHMARK_CAPTURE(Fp8From, fp32, DType::kF32);
BENCHMARK_CAPTURE(Fp8From, bf16, DType::kBF16);

void ChecksumInBlocks(benchmark::State& state) {
  Measure(state, [](std::byte* source, std::byte*) {
    benchmark::DoNotOptimize(Checksum({source, kBytes}));
  });
}
BENCHMARK(ChecksumInBlocks);

// Two in a hundred words change, at random. Applying includes the copy of the base.
void DeltaOfEachPiece(benchmark::State& state, bool apply) {
  constexpr size_t kPieceBytes = 2 * kMiB;
  const std::vector<std::byte> base(kBytes, std::byte{1});
  std::vector<std::byte> changed = base;
  std::mt19937 random(state.iterations());
  for (int64_t i = 0; i < kBytes / 100; ++i) changed[(random() % kBytes) | 1U] = std::byte{2};
  std::vector<std::byte> room(kPieceBytes);
  const auto encode = [&](size_t at) {
    return EncodeDelta({&base[at], kPieceBytes}, {&changed[at], kPieceBytes}, room).value();
  };
  const std::span<std::byte> first = encode(0);
  for ([[maybe_unused]] auto iteration : state) {
    for (size_t at = 0; at < kBytes; at += kPieceBytes) {
      if (apply) std::memcpy(&changed[at], &base[at], kPieceBytes);
      benchmark::DoNotOptimize(apply ? ApplyDelta(first, {&changed[at], kPieceBytes})
                                     : encode(at).empty());
    }
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
}
BENCHMARK_CAPTURE(DeltaOfEachPiece, encode, false);
BENCHMARK_CAPTURE(DeltaOfEachPiece, apply, true);

void Xxh3WithoutDispatch(benchmark::State& state) {
  Measure(state, [](std::byte* source, std::byte*) {
    benchmark::DoNotOptimize(kXxh3Baseline.hash(source, kBytes, 0));
  });
}
BENCHMARK(Xxh3WithoutDispatch);

}  // namespace
}  // namespace rdmad::test
