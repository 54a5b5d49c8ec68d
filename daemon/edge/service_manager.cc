#include "daemon/edge/service_manager.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "common/status.h"
#include "common/text.h"
#include "common/unique_fd.h"
#include "daemon/base/log.h"

namespace rdmad::edge {
namespace {

constexpr absl::Duration kLongestInterval = absl::Seconds(2);  // Keeps systemd's status text fresh.

}  // namespace

ServiceManager ServiceManager::FromEnvironment() {
  ServiceManager manager;
  manager.socket_ = GetVariable("NOTIFY_SOCKET");
  if (manager.socket_.size() >= sizeof(sockaddr_un::sun_path)) manager.socket_.clear();
  if (manager.socket_.starts_with('@')) manager.socket_[0] = '\0';  // An abstract address.
  if (int64_t micros = 0; absl::SimpleAtoi(GetVariable("WATCHDOG_USEC"), &micros) && micros > 0) {
    manager.watchdog_ = absl::Microseconds(micros);
  }
  return manager;
}

std::optional<absl::Duration> ServiceManager::interval() const {
  if (socket_.empty()) return std::nullopt;
  return std::min(watchdog_ / 4, kLongestInterval);
}

void ServiceManager::Alive(absl::string_view state) {
  Send(absl::StrCat(std::exchange(started_, true) ? "" : "READY=1\n",
                    "WATCHDOG=1\nSTATUS=", Printable(state)));
}

void ServiceManager::Stopping(absl::Duration at_most) {
  started_ = true;
  Send(absl::StrCat("STOPPING=1\nEXTEND_TIMEOUT_USEC=", absl::ToInt64Microseconds(at_most)));
}

void ServiceManager::Send(const std::string& message) const {
  if (socket_.empty()) return;
  sockaddr_un address = {.sun_family = AF_UNIX};
  std::ranges::copy(socket_, address.sun_path);
  const UniqueFd fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (sendto(fd.get(), message.data(), message.size(), MSG_NOSIGNAL,
             reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + socket_.size()) < 0) {
    LogDebug("%s", ErrnoError(errno, "writing to NOTIFY_SOCKET").message());
  }
}

}  // namespace rdmad::edge
