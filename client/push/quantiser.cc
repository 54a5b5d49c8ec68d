#include "client/push/quantiser.h"

#include <algorithm>
#include <map>
#include <utility>

#include "client/tensors/copies.h"
#include "common/status.h"
#include "kernels/fp8.h"

namespace rdmad::push {
namespace {

// What passes through the host at once: at most 16 MiB of a source.
constexpr int64_t kBandElements = 4 * kMiB;

// For sides that no one processor can reach. The CPU does the work, through `buffer`.
absl::StatusOr<uint32_t> QuantiseBand(Fp8Op band, const tensors::Place& source,
                                      const tensors::Place& target, std::byte* buffer,
                                      ThreadPool& threads) {
  tensors::Copies after;
  if (!source.on_host) {
    RDMAD_RETURN_IF_ERROR(tensors::RunCopy(band.ReadThrough(buffer), source, {}, threads));
  } else {
    const auto divert = [&](std::byte*& data, int64_t& stride, int64_t rows, int64_t row_bytes) {
      if (data == nullptr) return;
      after.Add({buffer, data, static_cast<uint64_t>(row_bytes), {{rows, row_bytes, stride}}}, {},
                target);
      data = std::exchange(buffer, buffer + (rows * row_bytes));
      stride = row_bytes;
    };
    divert(band.target, band.target_stride_bytes, band.rows, band.columns);
    divert(band.scales, band.scales_stride_bytes, band.BlockRows(),
           band.BlockColumns() * int64_t{sizeof(float)});
  }
  const uint32_t largest = RunFp8({band}, threads).front();
  RDMAD_RETURN_IF_ERROR(after.Run(threads));
  return largest;
}

absl::StatusOr<std::vector<uint32_t>> QuantiseBetween(absl::Span<const Fp8Op> ops,
                                                      const tensors::Place& source,
                                                      const tensors::Place& target,
                                                      ThreadPool& threads) {
  if (source.on_host && target.on_host) return RunFp8(ops, threads);
  if (!source.on_host && source.gpu == target.gpu) return source.gpu->Quantise(ops, source.stream);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(kBandElements * sizeof(float));
  std::vector<uint32_t> largest;
  for (const Fp8Op& op : ops) {
    const int64_t blocks = kBandElements / kFp8BlockSide / kFp8BlockSide;
    const int64_t columns = std::min(op.BlockColumns(), blocks) * kFp8BlockSide;
    const int64_t rows = kBandElements / columns / kFp8BlockSide * kFp8BlockSide;
    uint32_t& most = largest.emplace_back();
    for (int64_t row = 0; row < op.rows; row += rows) {
      for (int64_t column = 0; column < op.columns; column += columns) {
        RDMAD_ASSIGN_OR_RETURN(const uint32_t found,
                               QuantiseBand(op.Part(row, column, rows, columns), source, target,
                                            buffer.get(), threads));
        most = std::max(most, found);
      }
    }
  }
  return largest;
}

// One pass over some weights, sorted by what will run it.
class Fp8Pass {
 public:
  // The largest magnitude among the ops goes to `largest`.
  void Add(const std::vector<Fp8Op>& ops, const tensors::Place& source, uint32_t* largest) {
    Batch& batch = batches_[{source.gpu, source.stream}];
    batch.source = source;
    batch.ops.insert(batch.ops.end(), ops.begin(), ops.end());
    batch.results.resize(batch.ops.size(), largest);
  }

  absl::Status Run(const tensors::Place& target, ThreadPool& threads) const {
    for (const auto& [key, batch] : batches_) {
      RDMAD_ASSIGN_OR_RETURN(const std::vector<uint32_t> found,
                             QuantiseBetween(batch.ops, batch.source, target, threads));
      for (size_t i = 0; i < found.size(); ++i) {
        *batch.results[i] = std::max(*batch.results[i], found[i]);
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Batch {
    tensors::Place source;
    std::vector<Fp8Op> ops;
    std::vector<uint32_t*> results;
  };

  std::map<std::pair<Gpu*, GpuStream>, Batch> batches_;
};

// Gives each matrix its place among dense `values` and `scales`, or else the one `scale`.
void AimAt(std::byte* values, std::byte* scales, float scale, std::vector<Fp8Op>& matrices) {
  for (Fp8Op& op : matrices) {
    op.target = std::exchange(values, values + (op.rows * op.columns));
    op.target_stride_bytes = op.columns;
    op.scale = scale;
    if (scales == nullptr) continue;
    op.scales_stride_bytes = op.BlockColumns() * int64_t{sizeof(float)};
    op.scales = std::exchange(scales, scales + (op.BlockRows() * op.scales_stride_bytes));
  }
}

absl::Status CheckFinite(const tensors::LocalShard& weight, uint32_t largest) {
  if (largest < F32Bits::kInfinity) return absl::OkStatus();
  return weight.Blame(InvalidArgument(
      "its box %s holds %s, which no FP8 scale can represent; check whether training has diverged",
      weight.box.ToString(), largest == F32Bits::kInfinity ? "an infinity" : "a NaN"));
}

}  // namespace

void Quantiser::Add(const tensors::LocalShard& shard, std::byte* dense) {
  if (shard.IsScales()) {
    weights_.back().scales = dense;
  } else {
    weights_.push_back({&shard, dense});
  }
}

absl::Status Quantiser::Run(const tensors::Place& target, ThreadPool& threads) const {
  std::vector<uint32_t> largest(weights_.size());
  Fp8Pass first;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const auto& [shard, values, scales] = weights_[i];
    std::vector<Fp8Op> matrices = ListMatrices(*shard->cast_from, shard->view());
    if (shard->fp8 == Fp8Scale::kPerBlock) AimAt(values, scales, 0, matrices);
    first.Add(matrices, shard->place, &largest[i]);
  }
  RDMAD_RETURN_IF_ERROR(first.Run(target, threads));

  // One scale for a tensor is known only now that all of it has been read.
  std::vector<float> tensor_scales(weights_.size());
  Fp8Pass second;
  tensors::Copies copies;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const auto& [shard, values, scales] = weights_[i];
    RDMAD_RETURN_IF_ERROR(CheckFinite(*shard, largest[i]));
    if (shard->fp8 == Fp8Scale::kPerBlock || scales == nullptr) continue;
    tensor_scales[i] = Fp8ScaleFor(largest[i]);
    std::vector<Fp8Op> matrices = ListMatrices(*shard->cast_from, shard->view());
    AimAt(values, nullptr, tensor_scales[i], matrices);
    second.Add(matrices, shard->place, &largest[i]);
    copies.Add({reinterpret_cast<const std::byte*>(&tensor_scales[i]), scales, sizeof(float)}, {},
               target);
  }
  RDMAD_RETURN_IF_ERROR(second.Run(target, threads));
  return copies.Run(threads);
}

}  // namespace rdmad::push
