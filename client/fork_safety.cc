#include "client/fork_safety.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <vector>

#include "common/status.h"
#include "common/unix_socket.h"

namespace rdmad::internal {
namespace {

// gRPC closes its socket when it likes, and the number may then be reused, so the inode decides.
struct Socket {
  int fd;
  ino_t inode;

  bool StillOpen() const {
    struct stat info = {};
    return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) && info.st_ino == inode;
  }
};

// pthread_atfork takes no argument, so this has to be global.
struct Registry {
  std::mutex mutex;
  std::vector<Socket> sockets;
  std::atomic<bool> forked = false;
};

Registry& TheRegistry() {
  static auto* const registry = new Registry();  // A fork may come during exit.
  return *registry;
}

void BeforeFork() { TheRegistry().mutex.lock(); }

void InParent() { TheRegistry().mutex.unlock(); }

void InChild() {
  Registry& registry = TheRegistry();
  registry.forked = true;
  for (const Socket& socket : registry.sockets) {
    if (socket.StillOpen()) close(socket.fd);
  }
  registry.mutex.unlock();
}

}  // namespace

absl::StatusOr<UniqueFd> NewUninheritedSocket(int type) {
  Registry& registry = TheRegistry();
  static std::once_flag installed;
  std::call_once(installed, [] { pthread_atfork(BeforeFork, InParent, InChild); });
  const std::scoped_lock lock(registry.mutex);  // No fork comes between making and listing it.
  RDMAD_ASSIGN_OR_RETURN(UniqueFd socket, NewUnixSocket(type));
  struct stat info = {};
  if (fstat(socket.get(), &info) != 0) return ErrnoError(errno, "fstat");
  std::erase_if(registry.sockets, [](const Socket& known) { return !known.StillOpen(); });
  registry.sockets.push_back({socket.get(), info.st_ino});
  return socket;
}

absl::Status CheckNotForked() {
  if (!TheRegistry().forked) return absl::OkStatus();
  return FailedPrecondition(
      "this process was forked from one that had connected to rdmad, and so cannot use it; start "
      "it with spawn or exec, or fork before connecting");
}

}  // namespace rdmad::internal
