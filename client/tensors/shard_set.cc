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

ShardSet::ShardSet(std::vector<LocalShard> checked, Home chosen)
    : shards(std::move(checked)), home(std::move(chosen)), layout(SerialiseLayout(shards)) {}

const std::string& ShardSet::TiesLayout() const {
  std::call_once(ties_->once, [this] { ties_->layout = SerialiseTies(shards); });
  return ties_->layout;
}

}  // namespace rdmad::tensors
