#include "client/push/fp8_pass.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "client/tensors/copies.h"
#include "common/status.h"
#include "kernels/fp8_layout.h"

namespace rdmad::push {
namespace {

// How many elements pass through the host buffer at once: at most 16 MiB of F32.
constexpr int64_t kBandElements = 4 * kMiB;

// Quantises when no single processor can reach both the source and the target. The CPU does the
// work, through a buffer that holds one band of a large matrix, or many small matrices.
class Bands {
 public:
  Bands(const tensors::Place& source, const tensors::Place& target, ThreadPool& threads)
      : source_(source), target_(target), threads_(threads) {}

  // Raises `largest` to the op's largest magnitude, by the time that Flush returns.
  absl::Status Add(const Fp8Op& op, uint32_t& largest) {
    const int64_t blocks = kBandElements / kFp8BlockSide / kFp8BlockSide;
    const int64_t columns = std::min(op.BlockColumns(), blocks) * kFp8BlockSide;
    const int64_t rows = kBandElements / columns / kFp8BlockSide * kFp8BlockSide;
    for (int64_t row = 0; row < op.rows; row += rows) {
      for (int64_t column = 0; column < op.columns; column += columns) {
        const Fp8Op band = op.Part(row, column, rows, columns);
        if (used_bytes_ + RoomFor(band.rows * band.columns) > RoomFor(kBandElements)) {
          RDMAD_RETURN_IF_ERROR(Flush());
        }
        bands_.push_back(Divert(band));
        results_.push_back(&largest);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    RDMAD_RETURN_IF_ERROR(std::exchange(before_, {}).Run(threads_));
    const std::vector<uint32_t> found = RunFp8(std::exchange(bands_, {}), threads_);
    for (size_t i = 0; i < found.size(); ++i) *results_[i] = std::max(*results_[i], found[i]);
    results_.clear();
    used_bytes_ = 0;
    return std::exchange(after_, {}).Run(threads_);
  }

 private:
  // The buffer space for `elements` of source, or for their FP8 values and scales, with padding.
  static uint64_t RoomFor(int64_t elements) {
    return (elements * sizeof(float)) + (3 * kShardAlignmentBytes);
  }

  std::byte* Take(int64_t size_bytes) {
    const uint64_t end = used_bytes_ + RoundUp(size_bytes, kShardAlignmentBytes);
    return &buffer_[std::exchange(used_bytes_, end)];
  }

  // Redirects the band's GPU side, source or target, through the buffer.
  Fp8Op Divert(Fp8Op band) {
    if (!source_.on_host) {
      std::byte* dense = Take(band.rows * band.columns * DTypeBits(band.from) / 8);
      before_.Add(band.ReadThrough(dense), source_, {});
      return band;
    }
    const auto divert = [&](std::byte*& data, int64_t& stride, int64_t rows, int64_t row_bytes) {
      if (data == nullptr) return;
      std::byte* dense = Take(rows * row_bytes);
      after_.Add({dense, data, static_cast<uint64_t>(row_bytes), {{rows, row_bytes, stride}}}, {},
                 target_);
      data = dense;
      stride = row_bytes;
    };
    divert(band.target, band.target_stride_bytes, band.rows, band.columns);
    divert(band.scales, band.scales_stride_bytes, band.BlockRows(),
           band.BlockColumns() * int64_t{sizeof(float)});
    return band;
  }

  const tensors::Place source_;
  const tensors::Place target_;
  ThreadPool& threads_;
  const std::unique_ptr<std::byte[]> buffer_ =
      std::make_unique_for_overwrite<std::byte[]>(RoomFor(kBandElements));
  uint64_t used_bytes_ = 0;
  tensors::Copies before_;
  std::vector<Fp8Op> bands_;
  std::vector<uint32_t*> results_;
  tensors::Copies after_;
};

absl::StatusOr<std::vector<uint32_t>> QuantiseBetween(absl::Span<const Fp8Op> ops,
                                                      const tensors::Place& source,
                                                      const tensors::Place& target,
                                                      ThreadPool& threads) {
  if (source.on_host && target.on_host) return RunFp8(ops, threads);
  if (!source.on_host && source.gpu == target.gpu) return source.gpu->Quantise(ops, source.stream);
  std::vector<uint32_t> largest(ops.size());
  Bands bands(source, target, threads);
  for (size_t i = 0; i < ops.size(); ++i) RDMAD_RETURN_IF_ERROR(bands.Add(ops[i], largest[i]));
  RDMAD_RETURN_IF_ERROR(bands.Flush());
  return largest;
}

}  // namespace

void Fp8Pass::Add(const std::vector<Fp8Op>& ops, const tensors::Place& source,
                  const tensors::Place& target, uint32_t* largest) {
  if (ops.empty()) return;
  Batch& batch = batches_[{source.gpu, source.stream, target.gpu, target.on_host}];
  batch.source = source;
  batch.target = target;
  batch.ops.insert(batch.ops.end(), ops.begin(), ops.end());
  batch.results.resize(batch.ops.size(), largest);
}

absl::Status Fp8Pass::Run(ThreadPool& threads) const {
  for (const auto& [key, batch] : batches_) {
    RDMAD_ASSIGN_OR_RETURN(const std::vector<uint32_t> found,
                           QuantiseBetween(batch.ops, batch.source, batch.target, threads));
    for (size_t i = 0; i < found.size(); ++i) {
      if (uint32_t* largest = batch.results[i]) *largest = std::max(*largest, found[i]);
    }
  }
  return absl::OkStatus();
}

void AimAtValues(std::vector<Fp8Op>& matrices, const Box& part, const Box& whole,
                 std::byte* values) {
  const std::vector<int64_t> starts = ListMatrixStarts(part, whole);
  for (size_t i = 0; i < matrices.size(); ++i) {
    matrices[i].target = values + starts[i];
    matrices[i].target_stride_bytes = whole.extent.back();
  }
}

absl::Status CheckFinite(const tensors::LocalShard& weight, uint32_t largest) {
  if (largest < F32Bits::kInfinity) return absl::OkStatus();
  return weight.Blame(InvalidArgument(
      "its box %s holds %s, which no FP8 scale can represent; check whether training has diverged",
      weight.box.ToString(), largest == F32Bits::kInfinity ? "an infinity" : "a NaN"));
}

}  // namespace rdmad::push
