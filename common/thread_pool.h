#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "common/mutex.h"

namespace rdmad {

using Task = absl::AnyInvocable<void() &&>;

// Expires when whoever asked for some work no longer wants it.
using Interest = std::weak_ptr<const void>;

// The number of cores that this process may run on.
int UsableCores();

// Starts a thread with a name that `top` shows, and with every asynchronous signal blocked, so
// that signals reach the application's own threads and SIGPIPE reaches nobody.
std::thread StartThread(const std::string& name, Task body);

// Runs tasks on up to `max_threads` threads, which start when there is work for them.
class ThreadPool {
 public:
  static constexpr size_t kMaxWaiting = 65'536;

  ThreadPool(std::string name, int max_threads);
  ~ThreadPool() { Stop(); }

  // Whether fewer than kMaxWaiting tasks are queued. Check this before posting new work. Work that
  // has already begun posts without checking, so that it can always finish (BOUNDED). Thread-safe.
  bool HasRoom();

  // Thread-safe. The task is dropped after Stop, and may be dropped once `interest` has expired.
  void Post(Task task, std::optional<Interest> interest = std::nullopt);

  // Calls `body(i)` for each i in [0, count) and returns when all have finished. The caller works
  // too, so this completes even if the pool is busy or has no threads.
  void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> body);

  // Waits for running tasks, and drops those that have not started.
  void Stop();

 private:
  struct Waiting {
    Task task;
    std::optional<Interest> interest;
  };

  // Removes the queued tasks whose interest has expired. Destroy the result after releasing
  // `mutex_`, because a task's destructor may post.
  std::vector<Task> TakeUnwanted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TryToGrow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work();

  const std::string name_;
  const size_t max_threads_;
  Mutex mutex_;
  CondVar wake_;
  std::deque<Waiting> tasks_ ABSL_GUARDED_BY(mutex_);
  size_t calls_until_sweep_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
  size_t idle_threads_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rdmad
