#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace rdmad::edge {

// Reports the daemon's state to systemd, as sd_notify(3) describes. Each report is one datagram, so
// libsystemd is not needed.
class ServiceManager {
 public:
  // A manager that sends nothing.
  ServiceManager() = default;
  static ServiceManager FromEnvironment();

  // How often Alive must be called. Nothing if nobody listens.
  std::optional<absl::Duration> interval() const;

  // The first call also says that the daemon has started.
  void Alive(absl::string_view state);
  void Stopping(absl::Duration at_most);

 private:
  void Send(const std::string& message) const;

  std::string socket_;
  absl::Duration watchdog_ = absl::InfiniteDuration();
  bool started_ = false;
};

}  // namespace rdmad::edge
