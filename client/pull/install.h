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

// Staged bytes, from where an install plan's source starts.
struct Source {
  std::span<std::byte> bytes;
  tensors::Place place;

  // The first `gpu_bytes` are not there, but at the same offsets of the source that is `head`.
  uint64_t gpu_bytes = 0;
  uint32_t head = 0;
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

// A plan's copies into some shards. A later version of the same plan needs only ReadFrom.
class Install {
 public:
  // Turns the daemon's plan into copies from `sources` to `shards`. It finds every reason not to
  // install now, so that running the copies cannot fail half-way (WHOLE).
  static absl::StatusOr<Install> Prepare(const v1::InstallPlan& plan,
                                         const std::vector<Source>& sources,
                                         const std::vector<tensors::LocalShard>& shards);

  // Whether these are in the same places as the last, and hold all that is read.
  bool CanReadFrom(const std::vector<Source>& sources) const;

  // Turns the copies to other sources, and repeats the checks that depend on their bytes.
  // CanReadFrom must hold, and the shards must be those of Prepare. The last sources may be gone.
  absl::Status ReadFrom(const std::vector<Source>& sources,
                        const std::vector<tensors::LocalShard>& shards);

  uint64_t gpu_bytes() const { return gpu_bytes_; }  // Of those that it reads, how many are on one.
  const tensors::Copies& copies() const& { return copies_; }
  tensors::Copies copies() && { return std::move(copies_); }

 private:
  // What the copies assume of a source.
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
  tensors::Ties untied_;  // Ties of the destination that are two tensors in the version.
  std::map<int, std::vector<StagedBox>> untied_boxes_;  // By shard.
};

// The copies of Install::Prepare, for one use.
absl::StatusOr<tensors::Copies> PrepareInstall(const v1::InstallPlan& plan,
                                               const std::vector<Source>& sources,
                                               const std::vector<tensors::LocalShard>& shards);

}  // namespace rdmad::pull
