#pragma once

// Locks annotated for Clang's thread-safety analysis, which `./dev lint` runs. Mark what a mutex
// protects with ABSL_GUARDED_BY, and a function that needs the mutex held with
// ABSL_EXCLUSIVE_LOCKS_REQUIRED.
//
// libstdc++'s locks have no such annotations. absl::Mutex has them, but distributions build it
// without TSan's instrumentation, and it has process-wide state that a fork may leave locked.

#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"

namespace rdmad {

class ABSL_LOCKABLE Mutex {
 public:
  // Prefer MutexLock. These are for try-locking, for holding the mutex across a fork, and for
  // briefly releasing a lock that the caller holds.
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }

 private:
  friend class CondVar;
  friend class MutexLock;

  std::mutex mutex_;
};

// Holds a mutex until the end of the scope, except between calls of Unlock and Lock.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.mutex_) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

  void Unlock() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex> lock_;
};

// A `condition` runs with the mutex held, must not throw, and is annotated like any function:
//
//   wake_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_; });
class CondVar {
 public:
  template <typename Condition>
  void Wait(Mutex& mutex, Condition condition) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    changed_.wait(lock, std::move(condition));
    lock.release();
  }

  // Returns whether the condition came true.
  template <typename Condition>
  bool WaitFor(Mutex& mutex, absl::Duration timeout, Condition condition)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const bool met =
        changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), std::move(condition));
    lock.release();
    return met;
  }

  void NotifyOne() { changed_.notify_one(); }
  void NotifyAll() { changed_.notify_all(); }

 private:
  std::condition_variable changed_;
};

}  // namespace rdmad
