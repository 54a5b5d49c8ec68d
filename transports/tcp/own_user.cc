#include "transports/tcp/own_user.h"

#include <poll.h>

#include <cerrno>
#include <vector>

#include "common/socket_owner.h"
#include "common/status.h"
#include "transports/tcp/socket.h"

namespace rdmad::tcp {
namespace {

// How long to wait for another user's daemon to hang up. It can identify us in its log only while
// our end is open.
constexpr int kLingerMilliseconds = 500;

// Only a host's own addresses can be bound.
bool IsAnotherHosts(const SocketAddress& address) {
  const UniqueFd trial(socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return bind(trial.get(), address.get(), address.size) != 0 && errno == EADDRNOTAVAIL &&
         !address.IsLoopback();
}

absl::StatusOr<UniqueFd> ConnectAndCheck(const SocketAddress& address, absl::Duration timeout) {
  if (IsAnotherHosts(address)) return NotOnThisHost();
  absl::StatusOr<UniqueFd> socket = Connect(address.ToHostPort(), timeout);
  if (!socket.ok()) return Unavailable("%s", socket.status().message());
  absl::Status verdict = CheckCalleeIsOwnUser(socket->get());
  if (verdict.ok()) return socket;
  pollfd hang_up = {.fd = socket->get(), .events = POLLIN};
  if (absl::IsPermissionDenied(verdict)) poll(&hang_up, 1, kLingerMilliseconds);
  return verdict;
}

}  // namespace

absl::StatusOr<UniqueFd> ConnectToOwnUser(const HostPort& endpoint, absl::Duration timeout) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(endpoint));
  absl::Status failure;
  for (const SocketAddress& address : addresses) {
    absl::StatusOr<UniqueFd> socket = ConnectAndCheck(address, timeout);
    if (socket.ok()) return socket;
    if (!absl::IsPermissionDenied(failure)) failure = socket.status();
  }
  return failure;
}

absl::Status CheckNoOtherUserListens(const HostPort& endpoint) {
  for (const SocketAddress& address : Resolve(endpoint).value_or(std::vector<SocketAddress>())) {
    if (!address.IsLoopback()) continue;
    absl::Status verdict = CheckListenerIsOwnUser(address);
    if (absl::IsPermissionDenied(verdict)) return verdict;
  }
  return absl::OkStatus();
}

}  // namespace rdmad::tcp
