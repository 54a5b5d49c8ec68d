#include "client/process/fork_safety.h"

#include <pthread.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

#include "common/clock.h"
#include "common/status.h"
#include "common/unix_socket.h"

namespace rdmad::process {
namespace {

// A socket's owner closes it without telling the registry, and the descriptor's number may be
// reused. So the inode identifies the socket.
struct Socket {
  int fd;
  ino_t inode;

  bool StillOpen() const {
    struct stat info = {};
    return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) && info.st_ino == inode;
  }
};

// Runs inside fork, so it cannot use a generator that has state or a lock.
uint64_t DrawProcessId() {
  uint64_t id = 0;
  if (getrandom(&id, sizeof(id), GRND_NONBLOCK) < 0) {  // Early in boot, or in a strict sandbox.
    id = static_cast<uint64_t>(absl::ToUnixNanos(MonotonicNow())) ^
         (static_cast<uint64_t>(getpid()) << 40U);
  }
  return id == 0 ? 1 : id;
}

// pthread_atfork takes no argument, so this has to be global.
struct Registry {
  Mutex mutex;
  std::vector<Socket> sockets ABSL_GUARDED_BY(mutex);
  uint64_t process_id = DrawProcessId();  // Changes only in a new child, which has one thread.
};

Registry& TheRegistry();

// Thread-safety analysis cannot follow a lock from one fork handler to the next.
void BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.Lock(); }

void InParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.Unlock(); }

void InChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  Registry& registry = TheRegistry();
  registry.process_id = DrawProcessId();
  for (const Socket& socket : registry.sockets) {
    if (socket.StillOpen()) close(socket.fd);
  }
  registry.sockets.clear();
  registry.mutex.Unlock();
}

Registry& TheRegistry() {
  static auto* const registry = [] {
    pthread_atfork(BeforeFork, InParent, InChild);
    return new Registry();  // Never destroyed: a fork may come during exit.
  }();
  return *registry;
}

// Builds the registry when the library loads, so that no fork can interrupt its construction.
[[maybe_unused]] const Registry& registry_made_at_load = TheRegistry();

}  // namespace

uint64_t ProcessId() { return TheRegistry().process_id; }

absl::StatusOr<UniqueFd> NewUninheritedSocket(int type) {
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);  // No fork may come between creating and listing it.
  RDMAD_ASSIGN_OR_RETURN(UniqueFd socket, NewUnixSocket(type));
  struct stat info = {};
  if (fstat(socket.get(), &info) != 0) return ErrnoError(errno, "fstat");
  std::erase_if(registry.sockets, [](const Socket& known) { return !known.StillOpen(); });
  registry.sockets.push_back({socket.get(), info.st_ino});
  return socket;
}

Mutex& ForkMutex() { return TheRegistry().mutex; }

absl::Status ProcessBound::CheckNotForked() const {
  if (owner_ == ProcessId()) return absl::OkStatus();
  return FailedPrecondition(
      "this client, and all that came from it, belongs to the process that this one was forked "
      "from; connect again in this process");
}

}  // namespace rdmad::process
