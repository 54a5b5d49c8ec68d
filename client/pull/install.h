#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "client/tensors/copies.h"
#include "client/tensors/local_shards.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// Staged bytes, from where an install plan's source starts.
struct Source {
  std::span<std::byte> bytes;
  tensors::Place place;
};

// For each wanted shard, whether it is skipped because the version lacks it.
std::vector<bool> FindMissing(const v1::InstallPlan& plan);

// One of the times that a copy is made.
struct Repeat {
  uint32_t shard;
  uint64_t offset_bytes;
};

// At least one, or none if the copy runs through a shard that the plan lacks.
absl::InlinedVector<Repeat, 1> ListRepeats(const v1::InstallPlan& plan,
                                           const v1::InstallPlan::Copy& copy);

// Turns the daemon's plan into copies from `sources` to `shards`. It finds every reason not to
// install now, so that running the copies cannot fail half-way (WHOLE).
absl::StatusOr<tensors::Copies> PrepareInstall(const v1::InstallPlan& plan,
                                               const std::vector<Source>& sources,
                                               const std::vector<tensors::LocalShard>& shards);

}  // namespace rdmad::pull
