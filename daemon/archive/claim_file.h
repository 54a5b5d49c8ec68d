#pragma once

// The files by which daemons show that their cluster is using its folder in the store:
//
//   STORE/.claims/CLUSTER/hold-CATALOG-INCARNATION-MACHINE-NODE
//
// A claim file is empty, so it can be made on a full disk. Its daemon locks it, and touches it
// every few seconds. The lock reveals a death at once, but is trusted only on the same machine,
// because many network file systems do not share locks, or keep the locks of a machine that has
// vanished. Every function here blocks.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/wire/peer.pb.h"
#include "transports/disk/files.h"

namespace rdmad::archive {

// A claim that has not been touched for this long is a dead daemon's.
inline constexpr absl::Duration kClaimLifetime = absl::Seconds(20);

struct Claimant {
  wire::Process process;
  uint64_t catalog = 0;  // Zero while it is cut off from its catalog.
};

struct SeenClaim {
  Claimant claimant;
  bool holds = false;  // False if the daemon is only asking for the store.
  absl::Time touched;  // By the file server's clock.
};

// This daemon's claim. Destroying the object gives up the claim. Not thread-safe.
class ClaimFile {
 public:
  ClaimFile(disk::Path path, UniqueFd lock) : path_(std::move(path)), lock_(std::move(lock)) {}
  ClaimFile(const ClaimFile&) = delete;
  ClaimFile& operator=(const ClaimFile&) = delete;
  ~ClaimFile();

  // Marks the claim as held, and renews it. NOT_FOUND if another daemon has deleted it as stale.
  absl::Status Hold(const Claimant& self);

 private:
  disk::Path path_;
  const UniqueFd lock_;
};

struct ClaimResult {
  std::vector<SeenClaim> rivals;    // If there are none, this cluster may use the store.
  std::shared_ptr<ClaimFile> file;  // Null if there are rivals, or this node cannot write.
};

// Claims `cluster_folder`, unless another cluster has claimed it and ours has not. A daemon creates
// its file before it looks for others, so if two ask at once, at least one sees the other.
absl::StatusOr<ClaimResult> Claim(const disk::Path& cluster_folder, const Claimant& self,
                                  const std::function<bool(const Claimant&)>& is_ours);

}  // namespace rdmad::archive
