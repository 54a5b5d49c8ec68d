#pragma once

// Trainers fork for data loaders, and engines fork for workers. A child may connect for itself, but
// must not use what it inherits. If a child kept the parent's sockets, the parent's session would
// outlive the parent. If it used or destroyed the parent's objects, it would wait for threads that
// it does not have.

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

// Creates a Unix socket that every later forked child closes at once.
absl::StatusOr<UniqueFd> NewUninheritedSocket(int type);

// Other threads' forks wait while this mutex is held. Hold it briefly, and meanwhile call nothing
// else in this header.
Mutex& ForkMutex();

// The base class of objects that only the process that created them may use.
class ProcessBound {
 public:
  // Returns an error in any other process. Call it before taking a lock, because a thread of the
  // parent may have held the lock at the fork.
  absl::Status CheckNotForked() const;

 private:
  uint64_t owner_ = ProcessId();
};

// Like make_shared, but a forked child leaks the object instead of destroying it.
template <typename T, typename... Args>
std::shared_ptr<T> MakeSharedForThisProcess(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [owner = ProcessId()](T* object) {
            if (owner == ProcessId()) delete object;
          }};
}

// Returns this process's own instance of T. T is constructed from ProcessId(), and must return that
// ID from id(). Instances are never destroyed: one may be used during exit, and a child's copy of
// its parent's may be locked for ever.
template <typename T>
T& OnePerProcess() {
  static std::atomic<T*> current = nullptr;
  T* seen = current.load();
  if (seen != nullptr && seen->id() == ProcessId()) return *seen;
  auto fresh = std::make_unique<T>(ProcessId());
  return current.compare_exchange_strong(seen, fresh.get()) ? *fresh.release() : *seen;
}

}  // namespace rdmad::process
