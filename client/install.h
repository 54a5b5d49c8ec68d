#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "client/local_shards.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::internal {

// For each wanted shard, whether it is skipped because the version lacks it.
std::vector<bool> FindMissing(const v1::InstallPlan& plan);

// Turns the daemon's plan into copies from `sources` to `shards`. It finds every reason not to
// install now, so that running the copies cannot fail half-way (WHOLE).
absl::StatusOr<std::vector<CopyOp>> PrepareInstall(const v1::InstallPlan& plan,
                                                   const std::vector<std::span<std::byte>>& sources,
                                                   const std::vector<LocalShard>& shards);

}  // namespace rdmad::internal
