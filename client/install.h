#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "client/copies.h"
#include "client/local_shards.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::internal {

// Staged bytes, from where an install plan's source starts.
struct Source {
  std::span<std::byte> bytes;
  Place place;
};

// For each wanted shard, whether it is skipped because the version lacks it.
std::vector<bool> FindMissing(const v1::InstallPlan& plan);

// Turns the daemon's plan into copies from `sources` to `shards`. It finds every reason not to
// install now, so that running the copies cannot fail half-way (WHOLE).
absl::StatusOr<Copies> PrepareInstall(const v1::InstallPlan& plan,
                                      const std::vector<Source>& sources,
                                      const std::vector<LocalShard>& shards);

}  // namespace rdmad::internal
