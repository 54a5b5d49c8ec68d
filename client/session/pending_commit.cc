#include "client/session/pending_commit.h"

#include <algorithm>
#include <utility>

#include "client/process/interruption.h"
#include "common/clock.h"

namespace rdmad::session {

PendingCommit::PendingCommit(std::shared_ptr<Connection> connection,
                             const v1::BeginPushResponse& begun, const v1::EndPushResponse& ended,
                             std::string subject, absl::Duration commit_timeout)
    : session_(connection->session()),
      push_(begun.push()),
      decided_earlier_(ended.decided().begin(), ended.decided().end()),
      version_(begun.version()),
      run_(begun.run()),
      host_staging_(begun.host_staging()),
      host_staging_is_planned_(begun.host_staging_is_planned()),
      gpu_bytes_(begun.gpu_bytes()),
      subject_(std::move(subject)),
      // The daemon aborts at `commit_timeout`. Only a catalog outage delays it past the grace.
      deadline_(MonotonicNow() + commit_timeout + kAnswerGrace),
      connection_(std::move(connection)) {}

absl::Status PendingCommit::Wait(absl::Duration timeout) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  const absl::Time deadline = std::min(deadline_, MonotonicNow() + timeout);
  while (true) {
    MutexLock lock(mutex_);
    absl::Status pending = Ask(std::min(process::kInterruptionInterval, deadline - MonotonicNow()));
    if (connection_ == nullptr) {
      told_ = true;
      return outcome_;
    }
    lock.Unlock();
    if (MonotonicNow() >= deadline) return pending;
    RDMAD_RETURN_IF_ERROR(process::CheckNotInterrupted());
  }
}

std::optional<absl::Status> PendingCommit::Collect(const PendingCommit& later) {
  // Another thread is in Wait, and will report the outcome.
  if (!mutex_.TryLock()) return std::nullopt;
  std::optional<absl::Status> untold = TakeUntold(later);
  mutex_.Unlock();
  return untold;
}

std::optional<absl::Status> PendingCommit::TakeUntold(const PendingCommit& later) {
  // If the daemon died, the outcome is unknown. Do not fail a later push for that.
  if (connection_ != nullptr && connection_->lost()) told_ = true;
  if (later.session_ != session_ || later.decided_earlier_.contains(push_)) {
    Ask(absl::ZeroDuration()).IgnoreError();
  }
  if (connection_ != nullptr) return std::nullopt;
  return told_.exchange(true) ? absl::OkStatus() : outcome_;
}

void PendingCommit::Abandon(const absl::Status& outcome) {
  const MutexLock lock(mutex_);
  if (std::exchange(connection_, nullptr) != nullptr) outcome_ = outcome;
}

absl::Status PendingCommit::Ask(absl::Duration wait) {
  if (connection_ == nullptr) return absl::OkStatus();
  v1::WaitCommitRequest request;
  request.set_session(connection_->session());
  request.set_push(push_);
  request.set_wait_seconds(absl::ToDoubleSeconds(wait));
  const auto response = connection_->Call<v1::WaitCommitResponse>(request, wait);
  if (absl::IsDeadlineExceeded(response.status())) return response.status();
  if (!response.ok()) {
    outcome_ = WithContext(response.status(), "it is not known whether " + subject_ + " committed");
  } else if (response->has_pending()) {
    return DeadlineExceeded("%s has not committed yet: it is %s", subject_, response->pending());
  } else if (response->has_failure()) {
    outcome_ = ToStatus(response->failure());
  }
  connection_.reset();
  return absl::OkStatus();
}

}  // namespace rdmad::session
