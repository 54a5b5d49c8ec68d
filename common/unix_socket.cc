#include "common/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad {
namespace {

constexpr absl::string_view kDescriptorSuffix = ".fd";
constexpr size_t kMaxPathBytes = sizeof(sockaddr_un::sun_path) - 1;

absl::StatusOr<sockaddr_un> AddressOf(const std::string& path) {
  if (path.size() > kMaxPathBytes) return ErrnoError(ENAMETOOLONG, "socket path");
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, path.size());
  return address;
}

}  // namespace

std::string DefaultSocketPath() {
  return geteuid() == 0 ? kSystemSocketPath : absl::StrCat("/tmp/rdmad-", geteuid(), "/rdmad.sock");
}

std::string DescriptorSocketPath(const std::string& socket_path) {
  return absl::StrCat(socket_path, kDescriptorSuffix);
}

absl::Status CheckSocketPath(const std::string& socket_path) {
  const size_t limit = kMaxPathBytes - kDescriptorSuffix.size();
  if (socket_path.empty() || socket_path.size() > limit) {
    return InvalidArgument("socket path %s has %d bytes; choose one of 1 to %d", Quote(socket_path),
                           socket_path.size(), limit);
  }
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> NewUnixSocket(int type) {
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return ErrnoError(errno, "socket");
  return fd;
}

absl::Status ConnectUnix(int socket, const std::string& path) {
  RDMAD_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  const int rc = connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address));
  return rc == 0 ? absl::OkStatus() : ErrnoError(errno, "connect");
}

bool IsStaleSocket(const std::string& path, int type) {
  const absl::StatusOr<UniqueFd> fd = NewUnixSocket(type);
  return fd.ok() && ConnectUnix(fd->get(), path) == ErrnoError(ECONNREFUSED, "connect");
}

absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type) {
  RDMAD_ASSIGN_OR_RETURN(const sockaddr_un address, AddressOf(path));
  RDMAD_ASSIGN_OR_RETURN(UniqueFd fd, NewUnixSocket(type));
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return ErrnoError(errno, "bind");
  }
  if (listen(fd.get(), SOMAXCONN) != 0) return ErrnoError(errno, "listen");
  return fd;
}

}  // namespace rdmad
