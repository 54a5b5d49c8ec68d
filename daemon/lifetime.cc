#include "daemon/lifetime.h"

#include <unistd.h>

#include "common/clock.h"
#include "common/text.h"

namespace rdmad {
namespace {

constexpr absl::Duration kParentInterval = absl::Milliseconds(250);
constexpr absl::Duration kDrainInterval = absl::Milliseconds(50);

std::string ListTransfers(const metrics::StatusReport& status) {
  std::vector<std::string> items;
  for (const metrics::StatusReport::Transfer& transfer : status.transfers()) {
    items.push_back(absl::StrFormat(
        "%s of %s for %s", transfer.kind(),
        catalog::DescribeVersion({.model = transfer.name().model()}, transfer.version()),
        transfer.party()));
  }
  return ListSome(items);
}

}  // namespace

// With --exit-with, any NOTIFY_SOCKET in the environment belongs to the parent program, and is
// ignored.
Lifetime::Lifetime(const config::Options& options)
    : parent_(options.exit_with),
      drain_(options.drain),
      manager_(parent_ ? edge::ServiceManager() : edge::ServiceManager::FromEnvironment()) {
  sigemptyset(&signals_);
  sigaddset(&signals_, SIGTERM);
  sigaddset(&signals_, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
}

// Polls for the parent's death. PR_SET_PDEATHSIG would not do, since it fires when the thread that
// started us ends.
void Lifetime::Serve(const Daemon& daemon) {
  const absl::Duration interval =
      parent_ ? kParentInterval : manager_.interval().value_or(absl::Hours(1));
  do {
    if (parent_ && getppid() != *parent_) return;
    if (!manager_.interval()) continue;
    // Only an answer from the actors feeds the watchdog.
    if (const absl::StatusOr<metrics::StatusReport> status = daemon.GetStatus(); status.ok()) {
      manager_.Alive(status->ready() ? "ready" : "not ready: " + status->waiting_for());
    }
  } while (!AwaitSignal(interval));
}

void Lifetime::Drain(const Daemon& daemon) {
  manager_.Stopping(drain_ + absl::Seconds(2 * kShutdownSeconds));
  if (drain_ == absl::ZeroDuration()) return;
  daemon.Drain();
  const absl::Time deadline = MonotonicNow() + drain_;
  for (bool first = true;; first = false) {
    const absl::StatusOr<metrics::StatusReport> status = daemon.GetStatus();
    if (status.ok() && status->transfers().empty()) return;
    manager_.Alive("draining");
    const std::string left =
        status.ok() ? ListTransfers(*status) : std::string(status.status().message());
    if (first)
      LogInfo("draining for up to %s, or until another signal: %s", FormatSeconds(drain_), left);
    if (MonotonicNow() >= deadline || AwaitSignal(kDrainInterval)) {
      return LogWarning("cutting short: %s", left);
    }
  }
}

bool Lifetime::AwaitSignal(absl::Duration patience) const {
  const timespec limit = absl::ToTimespec(patience);
  return sigtimedwait(&signals_, nullptr, &limit) > 0;
}

}  // namespace rdmad
