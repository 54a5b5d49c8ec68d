#pragma once

// Trainers fork for data loaders, and engines for workers. A child may connect for itself, but what
// it inherits stays its parent's. If it kept our sockets, the parent's session would outlive the
// parent. If it used or destroyed our objects, it would wait for threads that it does not have.

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "common/mutex.h"
#include "common/unique_fd.h"

namespace rdmad::process {

// A random ID of this process. It is never zero, and each forked child gets a new one.
uint64_t ProcessId();

// A Unix socket that every later child closes, for as long as the descriptor still is that socket.
absl::StatusOr<UniqueFd> NewUninheritedSocket(int type);

// Other threads' forks wait while this is held. Hold it briefly, and call nothing else here.
Mutex& ForkMutex();

// The base of an object that only the process which made it may use.
class ProcessBound {
 public:
  // An error in any other process. Call it before taking a lock: a thread of the parent may have
  // held that at the fork.
  absl::Status CheckNotForked() const;

 private:
  uint64_t owner_ = ProcessId();
};

// As make_shared, but a forked child abandons the object instead of destroying it.
template <typename T, typename... Args>
std::shared_ptr<T> MakeSharedForThisProcess(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [owner = ProcessId()](T* object) {
            if (owner == ProcessId()) delete object;
          }};
}

// This process's T, which is made from the process's ID and gives it as id(). None is ever
// destroyed: it may be used during exit, and a parent's may be locked for good.
template <typename T>
T& OnePerProcess() {
  static std::atomic<T*> current = nullptr;
  T* seen = current.load();
  if (seen != nullptr && seen->id() == ProcessId()) return *seen;
  auto fresh = std::make_unique<T>(ProcessId());
  return current.compare_exchange_strong(seen, fresh.get()) ? *fresh.release() : *seen;
}

}  // namespace rdmad::process
