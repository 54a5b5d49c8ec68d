#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "client/tensors/copies.h"
#include "client/tensors/local_shards.h"
#include "client/tensors/ties.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// The mapped bytes of one of an install plan's sources.
struct Source {
  std::span<std::byte> bytes;
  tensors::Place place;

  // For a source that is split between GPU and host: its first `gpu_bytes` are not in `bytes`, but
  // at the same offsets in the source whose index is `head`.
  uint64_t gpu_bytes = 0;
  uint32_t head = 0;
};

// For each wanted shard, whether it is skipped because the version lacks it.
std::vector<bool> FindMissing(const v1::InstallPlan& plan);

// One execution of a repeating v1::InstallPlan::Copy.
struct Repeat {
  uint32_t shard;
  uint64_t offset_bytes;
};

// Expands a copy into its executions. Returns none if it names a shard that the plan lacks.
absl::InlinedVector<Repeat, 1> ListRepeats(const v1::InstallPlan& plan,
                                           const v1::InstallPlan::Copy& copy);

// The copies that carry out a plan into given shards. For a later version with the same plan, call
// ReadFrom rather than Prepare.
class Install {
 public:
  // Turns the daemon's plan into copies from `sources` to `shards`. All validation happens here, so
  // that running the copies cannot fail half-way (WHOLE).
  static absl::StatusOr<Install> Prepare(const v1::InstallPlan& plan,
                                         const std::vector<Source>& sources,
                                         const std::vector<tensors::LocalShard>& shards);

  // Returns whether `sources` are on the same devices as the current sources, and are large enough.
  bool CanReadFrom(const std::vector<Source>& sources) const;

  // Redirects the copies to `sources`, and repeats the checks that depend on the staged bytes.
  // Requires CanReadFrom, and the shards that Prepare was given. The old sources may be unmapped.
  absl::Status ReadFrom(const std::vector<Source>& sources,
                        const std::vector<tensors::LocalShard>& shards);

  uint64_t gpu_bytes() const { return gpu_bytes_; }  // How many of the bytes read are on a GPU.
  const tensors::Copies& copies() const& { return copies_; }
  tensors::Copies copies() && { return std::move(copies_); }

 private:
  // What the copies assume about one source.
  struct Region {
    uintptr_t address;
    tensors::Place place;
    uint64_t gpu_bytes;
    uint32_t head;
    uint64_t read_bytes = 0;
  };

  // A box of a shard, and where it is staged.
  struct StagedBox {
    Box box;
    Box stored;
    uint32_t source;
    uint64_t offset_bytes;
  };

  absl::Status CheckTiesAreEqual(const std::vector<Source>& sources,
                                 const std::vector<tensors::LocalShard>& shards) const;

  tensors::Copies copies_;
  uint64_t gpu_bytes_ = 0;
  std::vector<Region> regions_;
  tensors::Ties untied_;  // Shards that share memory, but are separate tensors in the version.
  std::map<int, std::vector<StagedBox>> untied_boxes_;  // By shard.
};

// Returns the copies of Install::Prepare, for a single use.
absl::StatusOr<tensors::Copies> PrepareInstall(const v1::InstallPlan& plan,
                                               const std::vector<Source>& sources,
                                               const std::vector<tensors::LocalShard>& shards);

}  // namespace rdmad::pull
