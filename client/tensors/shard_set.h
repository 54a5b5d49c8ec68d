#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// The implementation of PreparedShards: everything that can be computed from the shards alone.
struct ShardSet {
  static absl::StatusOr<std::shared_ptr<const ShardSet>> Check(absl::Span<const Shard> shards);

  // Like Check, for boxes that have no memory. Each gets its own placeholder addresses, in
  // ascending order, so that an install can be planned. Those addresses must never be accessed.
  static absl::StatusOr<std::shared_ptr<const ShardSet>> CheckWants(absl::Span<const Want> wants,
                                                                    std::optional<int> cuda_device);

  ShardSet() = default;
  ShardSet(std::vector<LocalShard> checked, Home chosen);

  // Returns a serialised v1::Layout whose aliases are the names that share memory. Only readers
  // need it, so it is computed on the first call. Thread-safe.
  const std::string& TiesLayout() const;

  std::vector<LocalShard> shards;
  Home home;
  bool has_memory = true;

  // A serialised v1::Layout with only the shards. Callers add fields by appending other serialised
  // Layouts, which Protobuf merges.
  std::string layout;

 private:
  struct Memo {
    std::once_flag once;
    std::string layout;
  };

  std::shared_ptr<Memo> ties_ = std::make_shared<Memo>();
};

}  // namespace rdmad::tensors
