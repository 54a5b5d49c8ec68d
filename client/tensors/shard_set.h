#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// What is behind a PreparedShards: all that a call works out from its shards alone.
struct ShardSet {
  static absl::StatusOr<std::shared_ptr<const ShardSet>> Check(absl::Span<const Shard> shards);

  // For shards that have no memory. Each is given addresses of its own, in order, so that an
  // install can be planned, but nothing is there.
  static absl::StatusOr<std::shared_ptr<const ShardSet>> CheckWants(absl::Span<const Want> wants,
                                                                    std::optional<int> cuda_device);

  ShardSet() = default;
  ShardSet(std::vector<LocalShard> checked, Home chosen);

  // A v1::Layout with the ties among these as destinations. Only readers need it, so the first
  // call works it out. Thread-safe.
  const std::string& TiesLayout() const;

  std::vector<LocalShard> shards;
  Home home;
  bool has_memory = true;
  std::string layout;  // A v1::Layout with only these. Messages laid end to end are read as one.

 private:
  struct Memo {
    std::once_flag once;
    std::string layout;
  };

  std::shared_ptr<Memo> ties_ = std::make_shared<Memo>();
};

}  // namespace rdmad::tensors
