#include "common/socket_owner.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>
#include <optional>

#include "common/status.h"
#include "common/unique_fd.h"

namespace rdmad {
namespace {

constexpr const char* kWayOutOfOwnUser =
    "Without TLS, a daemon talks only to its own user on its own host; give all the daemons "
    "--tls-dir, or --insecure to let in anyone";

absl::Status CannotTellOwner(const absl::Status& cause) {
  return Unavailable("cannot tell which user owns a socket (%s). %s", cause.message(),
                     kWayOutOfOwnUser);
}

void CopyEnd(const SocketAddress& address, void* host, uint16_t& port) {
  if (address.storage.ss_family == AF_INET) {
    const auto& v4 = reinterpret_cast<const sockaddr_in&>(address.storage);
    std::memcpy(host, &v4.sin_addr, sizeof(v4.sin_addr));
    port = v4.sin_port;
  } else {
    const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address.storage);
    std::memcpy(host, &v6.sin6_addr, sizeof(v6.sin6_addr));
    port = v6.sin6_port;
  }
}

// Finds the socket at `local` that is connected to `remote`. If `remote` is null, finds the socket
// that listens at `local`.
absl::StatusOr<std::optional<inet_diag_msg>> FindSocket(const SocketAddress& local,
                                                        const SocketAddress* remote) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request = {{.nlmsg_len = sizeof(request),
                .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                .nlmsg_flags = NLM_F_REQUEST},
               {.sdiag_family = static_cast<uint8_t>(local.storage.ss_family),
                .sdiag_protocol = IPPROTO_TCP,
                .id = {.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  inet_diag_sockid& id = request.body.id;
  CopyEnd(local, &id.idiag_src, id.idiag_sport);
  CopyEnd(remote != nullptr ? *remote : local, &id.idiag_dst, id.idiag_dport);
  if (remote == nullptr) id.idiag_dport = 0;

  // The kernel answers before send returns. What does not fit in `answer` is cut off.
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer = {};
  const UniqueFd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.valid() || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT) < 0) {
    return CannotTellOwner(ErrnoError(errno, "sock_diag"));
  }
  if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    int negated_error = 0;
    std::memcpy(&negated_error, &answer.body, sizeof(negated_error));
    if (negated_error == -ENOENT) return std::nullopt;
    return CannotTellOwner(ErrnoError(-negated_error, "sock_diag"));
  }
  // If no connection matches, the kernel returns a listener on the same port instead.
  if ((answer.body.idiag_state == TCP_LISTEN) != (remote == nullptr)) return std::nullopt;
  return answer.body;
}

// Whether this process's uid is ambiguous. A user namespace shows every unmapped user as the
// overflow uid, so if that is our own uid, other users' sockets look like ours.
bool OwnIdStandsForOthers() {
  uid_t overflow = 65534;
  std::ifstream("/proc/sys/kernel/overflowuid") >> overflow;
  if (geteuid() != overflow) return false;
  uid_t inside = 0;
  uid_t outside = 0;
  uid_t mapped = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> mapped;
  return mapped != std::numeric_limits<uid_t>::max();
}

absl::Status CheckOwner(const inet_diag_msg& socket) {
  if (socket.idiag_uid != geteuid()) {
    return absl::PermissionDeniedError(
        absl::StrFormat("it belongs to another user, uid %d, and this daemon to uid %d. %s, or run "
                        "them as one user",
                        socket.idiag_uid, geteuid(), kWayOutOfOwnUser));
  }
  static const bool is_ambiguous = OwnIdStandsForOthers();
  if (!is_ambiguous) return absl::OkStatus();
  return CannotTellOwner(
      Unavailable("this user namespace shows other users as uid %d too", geteuid()));
}

struct ConnectionEnds {
  SocketAddress near;
  SocketAddress far;
};

absl::Status AlreadyClosed() { return absl::CancelledError("it closed the connection"); }

absl::StatusOr<ConnectionEnds> EndsOf(int socket) {
  ConnectionEnds ends;
  if (getsockname(socket, ends.near.get(), &ends.near.size) != 0 ||
      getpeername(socket, ends.far.get(), &ends.far.size) != 0) {
    return AlreadyClosed();
  }
  return ends;
}

// A socket that no process holds has no inode, and its uid, often 0, means nothing. Such a socket
// is either closed or still in an accept queue. Set `may_be_queued` to allow a queued socket, once
// its listener has been checked.
absl::Status CheckFarEnd(int socket, const ConnectionEnds& ends, bool may_be_queued) {
  RDMAD_ASSIGN_OR_RETURN(const std::optional<inet_diag_msg> far, FindSocket(ends.far, &ends.near));
  // After a reset, the same addresses may be another connection's.
  RDMAD_RETURN_IF_ERROR(EndsOf(socket).status());
  if (!far) {
    pollfd state = {.fd = socket, .events = POLLRDHUP};
    return poll(&state, 1, 0) == 1 ? AlreadyClosed() : NotOnThisHost();
  }
  if (far->idiag_inode != 0) return CheckOwner(*far);
  const bool is_open = far->idiag_state == TCP_ESTABLISHED || far->idiag_state == TCP_SYN_RECV;
  return may_be_queued && is_open ? absl::OkStatus() : AlreadyClosed();
}

}  // namespace

absl::Status CheckCallerIsOwnUser(int socket) {
  RDMAD_ASSIGN_OR_RETURN(const ConnectionEnds ends, EndsOf(socket));
  return CheckFarEnd(socket, ends, /*may_be_queued=*/false);
}

// The listener is checked first. If the connection is still queued after that, it belongs to the
// listener that was checked.
absl::Status CheckCalleeIsOwnUser(int socket) {
  RDMAD_ASSIGN_OR_RETURN(const ConnectionEnds ends, EndsOf(socket));
  RDMAD_RETURN_IF_ERROR(CheckListenerIsOwnUser(ends.far));
  return CheckFarEnd(socket, ends, /*may_be_queued=*/true);
}

absl::Status CheckListenerIsOwnUser(const SocketAddress& address) {
  RDMAD_ASSIGN_OR_RETURN(const std::optional<inet_diag_msg> listener, FindSocket(address, nullptr));
  if (listener) return CheckOwner(*listener);
  return CannotTellOwner(Unavailable("sock_diag shows no listener there"));
}

absl::Status NotOnThisHost() {
  return FailedPrecondition("it is not on this host. %s", kWayOutOfOwnUser);
}

}  // namespace rdmad
