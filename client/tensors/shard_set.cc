#include "client/tensors/shard_set.h"

#include <utility>

#include "client/tensors/ties.h"
#include "common/status.h"

namespace rdmad::tensors {

absl::StatusOr<std::shared_ptr<const ShardSet>> ShardSet::Check(absl::Span<const Shard> shards) {
  RDMAD_ASSIGN_OR_RETURN(std::vector<LocalShard> checked, CheckShards(shards));
  Home home = ChooseHome(checked);
  return std::make_shared<const ShardSet>(std::move(checked), std::move(home));
}

absl::StatusOr<std::shared_ptr<const ShardSet>> ShardSet::CheckWants(
    absl::Span<const Want> wants, std::optional<int> cuda_device) {
  constexpr uintptr_t kAlignmentBytes = 256;  // The alignment of CUDA's allocations.
  const auto nowhere = [](uintptr_t address) {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  };
  std::vector<Shard> shards;
  shards.reserve(wants.size());
  for (const auto& [name, dtype, shape, global_shape, offset] : wants) {
    shards.push_back({name, dtype, nowhere(kAlignmentBytes), shape, global_shape, offset});
  }
  RDMAD_ASSIGN_OR_RETURN(std::vector<LocalShard> checked, CheckShards(shards));
  Home home;
  if (cuda_device) {
    RDMAD_ASSIGN_OR_RETURN(home.gpu, OpenGpu(*cuda_device));
  }
  for (uintptr_t next = kAlignmentBytes; LocalShard & shard : checked) {
    shard.MoveTo(nowhere(next), {home.gpu, /*on_host=*/home.gpu == nullptr});
    next += RoundUp(shard.size_bytes() + 1, kAlignmentBytes);
  }
  auto set = std::make_shared<ShardSet>(std::move(checked), std::move(home));
  set->has_memory = false;
  return set;
}

ShardSet::ShardSet(std::vector<LocalShard> checked, Home chosen)
    : shards(std::move(checked)), home(std::move(chosen)), layout(SerialiseLayout(shards)) {}

const std::string& ShardSet::TiesLayout() const {
  std::call_once(ties_->once, [this] { ties_->layout = SerialiseTies(shards); });
  return ties_->layout;
}

}  // namespace rdmad::tensors
