#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/process/fork_safety.h"
#include "client/pull/install.h"
#include "client/tensors/shard_set.h"
#include "common/mutex.h"
#include "kernels/checksum.h"

namespace rdmad::pull {

// The shards that a reader pulls into, with the work that can be reused from step to step: the
// layout that requests the shards, and the copies that fill them. A forked child does not use its
// parent's caches. Thread-safe.
class Destination : public std::enable_shared_from_this<Destination>,
                    private process::ProcessBound {
 public:
  struct Layout {
    std::string bytes;  // A v1::Layout.
    Fingerprint fingerprint;
  };

  // An Install that returns to its Destination's cache when it is dropped.
  using LentInstall = std::unique_ptr<Install, std::function<void(Install*)>>;

  static const std::shared_ptr<Destination>& Of(const PreparedShards& shards) {
    return shards.destination_;
  }

  // A null `set` stands for every tensor of a version. The Destination then has no shards.
  explicit Destination(std::shared_ptr<const tensors::ShardSet> set);

  bool everything() const { return everything_; }
  const tensors::ShardSet& set() const { return *set_; }

  // Returns the layout to request. Fails if the shards cannot be written by a pull.
  absl::StatusOr<std::shared_ptr<const Layout>> GetLayout(bool strict);

  // Returns the copies that carry out `plan` from `sources`, reusing an earlier step's if the plan
  // is the same. The caller must keep `sources` mapped for as long as it may run the copies.
  absl::StatusOr<LentInstall> LendInstall(const std::shared_ptr<const v1::InstallPlan>& plan,
                                          const std::vector<Source>& sources);

  // How often LendInstall found nothing to reuse.
  uint64_t installs_prepared() const { return installs_prepared_; }

 private:
  struct IdleInstall {
    std::weak_ptr<const v1::InstallPlan> plan;
    std::unique_ptr<Install> install;
  };

  absl::StatusOr<std::shared_ptr<const Layout>> MakeLayout(bool strict) const;

  // Takes a cached Install that fits, or returns null.
  std::unique_ptr<Install> TakeIdle(const std::shared_ptr<const v1::InstallPlan>& plan,
                                    const std::vector<Source>& sources);
  void KeepIdle(IdleInstall idle);

  const bool everything_;
  const std::shared_ptr<const tensors::ShardSet> set_;
  std::atomic<uint64_t> installs_prepared_ = 0;
  Mutex mutex_;
  std::array<std::shared_ptr<const Layout>, 2> layouts_
      ABSL_GUARDED_BY(mutex_);                            // Not strict, and strict.
  std::deque<IdleInstall> idle_ ABSL_GUARDED_BY(mutex_);  // The most recently used is first.
};

}  // namespace rdmad::pull
