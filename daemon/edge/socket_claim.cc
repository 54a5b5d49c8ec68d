#include "daemon/edge/socket_claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace rdmad::edge {
namespace {

// Returns the socket's folder, locked so that two daemons that start together take turns.
absl::StatusOr<UniqueFd> LockFolder(const std::string& socket_path) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(socket_path, error).parent_path();
  if (!error) std::filesystem::create_directories(folder, error);
  if (error) return ErrnoError(error.value(), "making its folder");
  UniqueFd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat info = {};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) return ErrnoError(errno, "opening its folder");
  if (socket_path == DefaultSocketPath() && info.st_uid != geteuid()) {
    return FailedPrecondition("its folder belongs to another user");
  }
  // May fail on some file systems. RemoveIfStale still catches most conflicts.
  flock(fd.get(), LOCK_EX);
  return fd;
}

absl::Status RemoveIfStale(const std::string& path, int type) {
  struct stat info = {};
  if (lstat(path.c_str(), &info) != 0) return absl::OkStatus();
  if (!S_ISSOCK(info.st_mode)) return AlreadyExists("%s exists and is not a socket", Quote(path));
  if (!IsStaleSocket(path, type)) {
    return AlreadyExists("it is in use: another rdmad is already running there");
  }
  return unlink(path.c_str()) == 0 ? absl::OkStatus()
                                   : ErrnoError(errno, "removing a stale socket");
}

struct ClaimedSockets {
  UniqueFd rpc;
  UniqueFd descriptors;
};

absl::StatusOr<ClaimedSockets> Claim(const std::string& socket_path) {
  RDMAD_ASSIGN_OR_RETURN(const UniqueFd lock, LockFolder(socket_path));
  RDMAD_RETURN_IF_ERROR(RemoveIfStale(DescriptorSocketPath(socket_path), SOCK_SEQPACKET));
  RDMAD_RETURN_IF_ERROR(RemoveIfStale(socket_path, SOCK_STREAM));
  ClaimedSockets sockets;
  RDMAD_ASSIGN_OR_RETURN(sockets.descriptors,
                         ListenUnix(DescriptorSocketPath(socket_path), SOCK_SEQPACKET));
  RDMAD_ASSIGN_OR_RETURN(sockets.rpc, ListenUnix(socket_path, SOCK_STREAM));
  return sockets;
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketClaim>> SocketClaim::Make(const std::string& socket_path) {
  absl::StatusOr<ClaimedSockets> sockets = Claim(socket_path);
  if (!sockets.ok()) {
    return WithAdvice(WithContext(sockets.status(), "cannot listen on " + Quote(socket_path)),
                      "Choose another --socket");
  }
  return std::unique_ptr<SocketClaim>(
      new SocketClaim(socket_path, std::move(sockets->rpc), std::move(sockets->descriptors)));
}

// When descriptors run out, the descriptor socket still answers, to tell the client why.
SocketClaim::SocketClaim(std::string socket_path, UniqueFd rpc_socket, UniqueFd descriptor_socket)
    : socket_path_(std::move(socket_path)),
      rpc_listener_(
          std::make_shared<Listener>(std::move(rpc_socket), Listener::WhenShort::kHangUp)),
      descriptor_listener_(
          std::make_shared<Listener>(std::move(descriptor_socket), Listener::WhenShort::kAnswer)) {}

absl::Status SocketClaim::SetMode(mode_t mode) const {
  for (const std::string& path : {socket_path_, DescriptorSocketPath(socket_path_)}) {
    if (chmod(path.c_str(), mode) != 0)
      return ErrnoError(errno, "cannot apply --socket-access to " + Quote(path));
  }
  return absl::OkStatus();
}

SocketClaim::~SocketClaim() {
  unlink(socket_path_.c_str());
  unlink(DescriptorSocketPath(socket_path_).c_str());
}

}  // namespace rdmad::edge
