#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "client/session/connection.h"
#include "common/mutex.h"

namespace rdmad::session {

// The client's side of a sealed push: learns its outcome once, and knows whether anyone has been
// told of it. Thread-safe.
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

  // Counts as telling the caller.
  absl::Status Wait(absl::Duration timeout);

  // Does not wait. Nothing while the push is pending; afterwards a failure that nobody has been
  // told of, or OK. It makes no call if the push was still pending when `later` was sealed.
  std::optional<absl::Status> Collect(const PendingCommit& later);

  // Stops asking, and lets go of the session.
  void Abandon(const absl::Status& outcome);

  bool told() const { return told_; }

 private:
  std::optional<absl::Status> TakeUntold(const PendingCommit& later)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Sets `outcome_`, or returns what the commit waits for.
  absl::Status Ask(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t session_;
  const uint64_t push_;
  const std::set<uint64_t> decided_earlier_;  // The session's pushes, when this one was sealed.
  const uint64_t version_;
  const std::string run_;
  const std::string host_staging_;
  const bool host_staging_is_planned_;
  const uint64_t gpu_bytes_;
  const std::string subject_;
  const absl::Time deadline_;
  std::atomic<bool> told_ = false;
  Mutex mutex_;  // The daemon tells an outcome once, so one thread asks at a time.
  std::shared_ptr<Connection> connection_
      ABSL_GUARDED_BY(mutex_);  // Null once there is an outcome.
  absl::Status outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::session
