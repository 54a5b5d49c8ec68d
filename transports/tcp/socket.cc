#include "transports/tcp/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/sendfile.h>

#include <cerrno>

#include "common/status.h"

namespace rdmad::tcp {
namespace {

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

absl::StatusOr<UniqueFd> NewSocket(const SocketAddress& address) {
  UniqueFd fd(socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return ErrnoError(errno, "socket");
  return fd;
}

absl::StatusOr<UniqueFd> ConnectTo(const SocketAddress& address, absl::Duration timeout) {
  RDMAD_ASSIGN_OR_RETURN(UniqueFd fd, NewSocket(address));
  if (connect(fd.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    return ErrnoError(errno, "connect");
  }
  pollfd wait = {.fd = fd.get(), .events = POLLOUT};
  int error = ETIMEDOUT;
  socklen_t size = sizeof(error);
  if (poll(&wait, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) == 1) {
    getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error != 0) return ErrnoError(error, "connect");
  Tune(fd.get());
  return fd;
}

// Makes either wildcard address listen on both IPv4 and IPv6, if the kernel has both.
SocketAddress Widen(const SocketAddress& address) {
  if (!address.IsWildcard()) return address;
  const bool has_ipv6 = UniqueFd(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)).valid();
  const HostPort wildcard = {has_ipv6 ? "::" : "0.0.0.0", address.ToHostPort().port};
  return Resolve(wildcard).value_or(std::vector{address}).front();
}

absl::StatusOr<size_t> Moved(ssize_t result, const char* call) {
  if (result >= 0) return static_cast<size_t>(result);
  if (errno == EAGAIN || errno == EINTR) return 0;
  return ErrnoError(errno, call);
}

}  // namespace

absl::StatusOr<UniqueFd> Listen(const HostPort& endpoint) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(endpoint));
  const SocketAddress address = Widen(addresses.front());
  RDMAD_ASSIGN_OR_RETURN(UniqueFd fd, NewSocket(address));
  SetOption(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);  // So that [::] serves IPv4 too.
  if (bind(fd.get(), address.get(), address.size) != 0) return ErrnoError(errno, "bind");
  if (listen(fd.get(), SOMAXCONN) != 0) return ErrnoError(errno, "listen");
  return fd;
}

absl::StatusOr<SocketAddress> LocalAddress(int socket) {
  SocketAddress address;
  if (getsockname(socket, address.get(), &address.size) != 0) {
    return ErrnoError(errno, "getsockname");
  }
  return address;
}

absl::StatusOr<UniqueFd> Connect(const HostPort& endpoint, absl::Duration timeout) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(endpoint));
  absl::StatusOr<UniqueFd> connected;
  for (const SocketAddress& address : addresses) {
    connected = ConnectTo(address, timeout);
    if (connected.ok()) break;
  }
  return connected;
}

void Tune(int socket) {
  // Buffer sizes are left alone: setting one turns off the kernel's own, better, sizing.
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, 30);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPCNT, 3);
}

absl::StatusOr<size_t> SendSome(int socket, std::span<const std::byte> data, bool more) {
  return Moved(send(socket, data.data(), data.size(), MSG_NOSIGNAL | (more ? MSG_MORE : 0)),
               "send");
}

absl::StatusOr<size_t> SendFileSome(int socket, int file, uint64_t offset_bytes,
                                    size_t size_bytes) {
  auto offset = static_cast<off_t>(offset_bytes);
  return Moved(sendfile(socket, file, &offset, size_bytes), "sendfile");
}

absl::StatusOr<size_t> ReceiveSome(int socket, std::span<std::byte> data) {
  const ssize_t received = recv(socket, data.data(), data.size(), 0);
  if (received == 0) return Unavailable("the peer closed the data connection");
  return Moved(received, "recv");
}

}  // namespace rdmad::tcp
