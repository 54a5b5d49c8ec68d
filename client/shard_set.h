#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/local_shards.h"

namespace rdmad::internal {

// What is behind a PreparedShards: all that a call works out from its shards alone.
struct ShardSet {
  static absl::StatusOr<std::shared_ptr<const ShardSet>> Check(absl::Span<const Shard> shards);

  ShardSet() = default;
  ShardSet(std::vector<LocalShard> checked, Home chosen);

  std::vector<LocalShard> shards;
  Home home;
  std::string layout;  // A v1::Layout with only these. Messages laid end to end are read as one.
};

}  // namespace rdmad::internal
