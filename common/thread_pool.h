#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"

namespace rdmad {

using Task = absl::AnyInvocable<void() &&>;

// The number of cores that this process may run on.
int UsableCores();

// Starts a thread with a name that `top` shows, and with every asynchronous signal blocked, so
// that signals reach the application's own threads and SIGPIPE reaches nobody.
std::thread StartThread(const std::string& name, Task body);

// Runs tasks on up to `max_threads` threads, which start when there is work for them.
class ThreadPool {
 public:
  ThreadPool(std::string name, int max_threads);
  ~ThreadPool() { Stop(); }

  // Thread-safe. After Stop, the task is dropped.
  void Post(Task task);

  // Calls `body(i)` for each i in [0, count) and returns when all have finished. The caller works
  // too, so this completes even if the pool is busy or has no threads.
  void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> body);

  // Waits for running tasks, and drops those that have not started.
  void Stop();

 private:
  void TryToGrow();
  void Work();

  const std::string name_;
  const size_t max_threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Task> tasks_;
  std::vector<std::thread> threads_;
  size_t idle_threads_ = 0;
  bool stopping_ = false;
};

}  // namespace rdmad
