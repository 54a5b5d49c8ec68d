#pragma once

#include <csignal>

#include "daemon/daemon.h"
#include "daemon/edge/service_manager.h"

namespace rdmad {

// What the main thread does while the daemon runs: it waits for a signal to stop, and reports to
// the service manager. Construct it before starting any other thread, so that all threads inherit
// its signal mask.
class Lifetime {
 public:
  explicit Lifetime(const config::Options& options);

  // Returns on SIGTERM or SIGINT, or when the process of --exit-with has ended.
  void Serve(const Daemon& daemon);

  // Refuses new work. Returns when what is under way has ended, at the deadline, or on a signal.
  void Drain(const Daemon& daemon);

 private:
  bool AwaitSignal(absl::Duration patience) const;

  const std::optional<int> parent_;
  const absl::Duration drain_;
  edge::ServiceManager manager_;
  sigset_t signals_ = {};
};

// If a driver hangs on the way out, SIGALRM ends the process after this long.
inline constexpr unsigned kShutdownSeconds = 15;

}  // namespace rdmad
