#include "daemon/edge/control_port.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "common/socket_owner.h"
#include "common/status.h"
#include "daemon/base/log.h"
#include "daemon/config/options.h"
#include "transports/tcp/socket.h"

namespace rdmad::edge {
namespace {

// A peer that has acknowledged nothing for this long has gone, and its answers are dropped.
constexpr int kUnacknowledgedMilliseconds = 20'000;

bool IsPortInUse(const absl::Status& status) {
  return status.code() == absl::ErrnoToStatusCode(EADDRINUSE);
}

// Skips addresses that this host lacks, as `localhost` has where IPv6 is off. But if a requested
// port is in use on any address, this fails, so that the port is never shared with another program.
absl::StatusOr<std::vector<UniqueFd>> ListenOnEach(const HostPort& endpoint) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(endpoint));
  std::vector<UniqueFd> sockets;
  std::vector<HostPort> tried;
  absl::Status failure;
  uint16_t port = endpoint.port;
  for (const SocketAddress& address : addresses) {
    if (std::ranges::count(tried, address.ToHostPort()) > 0) continue;
    tried.push_back(address.ToHostPort());
    absl::StatusOr<UniqueFd> socket = tcp::Listen({address.ToHostPort().host, port});
    if (IsPortInUse(socket.status()) && endpoint.port != 0) return socket.status();
    failure.Update(socket.status());
    if (!socket.ok()) continue;
    RDMAD_ASSIGN_OR_RETURN(const SocketAddress bound, tcp::LocalAddress(socket->get()));
    port = bound.ToHostPort().port;
    sockets.push_back(*std::move(socket));
  }
  if (sockets.empty()) return failure;
  return sockets;
}

void LogStranger(const absl::Status& why) {
  LogWarning("refused a connection to the control port: %s", why.message());
}

}  // namespace

absl::StatusOr<ControlPort> ControlPort::Open(const config::Options& options) {
  const HostPort& endpoint = options.listen.value();
  absl::StatusOr<std::vector<UniqueFd>> sockets = ListenOnEach(endpoint);
  if (!sockets.ok()) {
    return Unavailable(
        "cannot listen on %s: the port is in use, or the address is not this node's (%s); choose "
        "another --listen",
        endpoint.ToString(), sockets.status().message());
  }
  ControlPort port;
  for (UniqueFd& socket : *sockets) {
    RDMAD_ASSIGN_OR_RETURN(const SocketAddress bound, tcp::LocalAddress(socket.get()));
    port.number = bound.ToHostPort().port;
    // Fail now if the kernel cannot report our own socket's owner, since we would then refuse
    // everyone.
    if (options.CallsOnlyOwnUser()) {
      RDMAD_RETURN_IF_ERROR(WithContext(CheckListenerIsOwnUser(bound),
                                        "cannot keep other users off " + endpoint.ToString()));
    }
    // Accepted connections inherit these options.
    tcp::Tune(socket.get());
    setsockopt(socket.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &kUnacknowledgedMilliseconds,
               sizeof(kUnacknowledgedMilliseconds));
    port.listeners.push_back(
        std::make_shared<Listener>(std::move(socket), Listener::WhenShort::kWait,
                                   options.AdmitsOnlyOwnUser() ? LogStranger : nullptr));
  }
  return port;
}

}  // namespace rdmad::edge
