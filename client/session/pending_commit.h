#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "client/session/connection.h"
#include "common/mutex.h"

namespace rdmad::session {

// The client's side of a sealed push. It fetches the push's outcome once, and remembers whether
// that outcome has been reported ("told") to the caller. Thread-safe.
class PendingCommit : private process::ProcessBound {
 public:
  PendingCommit(std::shared_ptr<Connection> connection, const v1::BeginPushResponse& begun,
                const v1::EndPushResponse& ended, std::string subject,
                absl::Duration commit_timeout);

  uint64_t version() const { return version_; }
  const std::string& run() const { return run_; }
  const std::string& host_staging() const { return host_staging_; }

  bool host_staging_is_planned() const { return host_staging_is_planned_; }
  uint64_t gpu_bytes() const { return gpu_bytes_; }
  bool IsOfSameVersion(const PendingCommit& other) const {
    return subject_ == other.subject_ && run_ == other.run_;
  }

  // Waits for the outcome. Returning the outcome counts as reporting it.
  absl::Status Wait(absl::Duration timeout);

  // Returns nullopt while the push is pending. Afterwards returns its failure if that is
  // unreported, and otherwise OK. Does not wait, and does not call the daemon if this push was
  // still pending when the push `later` was sealed.
  std::optional<absl::Status> Collect(const PendingCommit& later);

  // Settles a pending push with `outcome`, and drops the reference to the connection.
  void Abandon(const absl::Status& outcome);

  bool told() const { return told_; }

 private:
  std::optional<absl::Status> TakeUntold(const PendingCommit& later)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Asks the daemon. Sets `outcome_` if the push has ended, and otherwise returns
  // DEADLINE_EXCEEDED.
  absl::Status Ask(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t session_;
  const uint64_t push_;

  // The session's earlier pushes that already had an outcome when this push was sealed.
  const std::set<uint64_t> decided_earlier_;

  const uint64_t version_;
  const std::string run_;
  const std::string host_staging_;
  const bool host_staging_is_planned_;
  const uint64_t gpu_bytes_;
  const std::string subject_;
  const absl::Time deadline_;
  std::atomic<bool> told_ = false;
  Mutex mutex_;  // The daemon reports an outcome only once, so one thread asks at a time.
  std::shared_ptr<Connection> connection_
      ABSL_GUARDED_BY(mutex_);  // Null once there is an outcome.
  absl::Status outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::session
