#include "client/push/quantiser.h"

#include "client/push/fp8_pass.h"
#include "client/tensors/copies.h"
#include "client/tensors/fp8_shards.h"
#include "common/status.h"
#include "kernels/fp8_layout.h"

namespace rdmad::push {
namespace {

// Like AimAtValues, for the scales of `part`, which must consist of whole blocks.
void AimAtScales(std::vector<Fp8Op>& matrices, const Box& part, const Box& whole,
                 std::byte* scales) {
  const Box held = BlocksStartingIn(whole);
  const std::vector<int64_t> starts = ListMatrixStarts(BlocksOf(part), held);
  for (size_t i = 0; i < matrices.size(); ++i) {
    matrices[i].scales = scales + (starts[i] * sizeof(float));
    matrices[i].scales_stride_bytes = held.extent.back() * int64_t{sizeof(float)};
  }
}

}  // namespace

void Quantiser::Add(const tensors::LocalShard& shard, std::byte* dense) {
  if (!shard.IsScales()) {
    weights_.push_back({&shard, dense});
  } else if (shard.size_bytes() > 0) {  // Empty scales may be on another device than their weight.
    weights_.back().scales = dense;
  }
}

absl::Status Quantiser::Run(const tensors::Place& target, ThreadPool& threads) const {
  std::vector<uint32_t> largest(weights_.size());
  Fp8Pass first;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const auto& [shard, values, scales] = weights_[i];
    const std::optional<Box> uncut = tensors::FindUncutPart(*shard);
    if (!uncut) continue;
    const tensors::LocalShard part = shard->Part(*uncut);
    std::vector<Fp8Op> matrices = ListMatrices(*part.cast_from, part.view());
    if (shard->fp8 == Fp8Scale::kPerBlock) {
      AimAtValues(matrices, part.box, shard->box, values);
      AimAtScales(matrices, part.box, shard->box, scales);
    }
    first.Add(matrices, shard->place, target, &largest[i]);
  }
  RDMAD_RETURN_IF_ERROR(first.Run(threads));

  // A per-tensor scale is known only after the first pass has read the whole tensor.
  std::vector<float> tensor_scales(weights_.size());
  Fp8Pass second;
  tensors::Copies copies;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const auto& [shard, values, scales] = weights_[i];
    RDMAD_RETURN_IF_ERROR(CheckFinite(*shard, largest[i]));
    if (shard->fp8 == Fp8Scale::kPerBlock || shard->box.extent != shard->global_shape) continue;
    tensor_scales[i] = Fp8ScaleFor(largest[i]);
    std::vector<Fp8Op> matrices = ListMatrices(*shard->cast_from, shard->view());
    AimAtValues(matrices, shard->box, shard->box, values);
    for (Fp8Op& op : matrices) op.scale = tensor_scales[i];
    second.Add(matrices, shard->place, target);
    copies.Add({reinterpret_cast<const std::byte*>(&tensor_scales[i]), scales, sizeof(float)}, {},
               target);
  }
  RDMAD_RETURN_IF_ERROR(second.Run(threads));
  return copies.Run(threads);
}

}  // namespace rdmad::push
