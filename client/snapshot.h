#pragma once

#include <memory>
#include <vector>

#include "client/local_shards.h"
#include "client/pending_commit.h"

namespace rdmad::internal {

// Borrows a segment, copies `shards` into it and seals it.
absl::StatusOr<std::shared_ptr<PendingCommit>> TakeSnapshot(
    const std::shared_ptr<Connection>& connection, const v1::ModelName& name,
    const std::vector<LocalShard>& shards, const PushOptions& options);

}  // namespace rdmad::internal
