#include "common/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <latch>
#include <memory>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace rdmad {

int UsableCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

std::thread StartThread(const std::string& name, Task body) {
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  const absl::Cleanup restore = [&previous] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); };

  // Linux's limit for a thread's name.
  constexpr size_t kMaxNameBytes = 15;
  return std::thread([name = name.substr(0, kMaxNameBytes), body = std::move(body)]() mutable {
    pthread_setname_np(pthread_self(), name.c_str());
    std::move(body)();
  });
}

ThreadPool::ThreadPool(std::string name, int max_threads)
    : name_(std::move(name)), max_threads_(static_cast<size_t>(max_threads)) {}

bool ThreadPool::HasRoom() {
  std::vector<Task> unwanted;
  const MutexLock lock(mutex_);
  unwanted = TakeUnwanted();
  return tasks_.size() < kMaxWaiting;
}

void ThreadPool::Post(Task task, std::optional<Interest> interest) {
  std::vector<Task> unwanted;
  {
    const MutexLock lock(mutex_);
    if (stopping_) return;
    unwanted = TakeUnwanted();
    tasks_.push_back({std::move(task), std::move(interest)});
    if (tasks_.size() > idle_threads_ && threads_.size() < max_threads_) TryToGrow();
  }
  wake_.NotifyOne();
}

void ThreadPool::ParallelFor(size_t count, absl::FunctionRef<void(size_t)> body) {
  if (count == 0) return;
  // A helper may start after this call has returned. It then claims no index, so it never
  // touches `body`, and the shared state is all that has to outlive us.
  struct State {
    explicit State(size_t count) : unfinished(static_cast<std::ptrdiff_t>(count)) {}
    std::atomic<size_t> next = 0;
    std::latch unfinished;
  };
  const auto state = std::make_shared<State>(count);
  const auto under_way = std::make_shared<char>();
  const auto work = [state, count, body] {
    for (size_t i = state->next++; i < count; i = state->next++) {
      body(i);
      state->unfinished.count_down();
    }
  };
  for (size_t i = 0; i < std::min(max_threads_, count - 1); ++i) Post(work, under_way);
  work();
  state->unfinished.wait();
}

void ThreadPool::Stop() {
  std::deque<Waiting> dropped;  // Destroyed without the lock: a task's destructor may post.
  std::vector<std::thread> threads;
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    dropped.swap(tasks_);
    threads.swap(threads_);
  }
  wake_.NotifyAll();
  for (std::thread& thread : threads) thread.join();
}

// If the workers hang, nothing leaves the queue, and each retry would add one more task to it.
// Sweeps are spaced out so that a call costs kTasksSweptPerCall tasks on average.
std::vector<Task> ThreadPool::TakeUnwanted() {
  constexpr size_t kTasksSweptPerCall = 64;
  if (tasks_.size() < kTasksSweptPerCall) return {};
  if (calls_until_sweep_ > 0) {
    --calls_until_sweep_;
    return {};
  }
  std::vector<Task> unwanted;
  for (auto& [task, interest] : tasks_) {
    if (interest && interest->expired()) unwanted.push_back(std::exchange(task, nullptr));
  }
  std::erase_if(tasks_, [](const Waiting& waiting) { return waiting.task == nullptr; });
  calls_until_sweep_ = tasks_.size() / kTasksSweptPerCall;
  return unwanted;
}

void ThreadPool::TryToGrow() {
  try {
    threads_.push_back(StartThread(name_, [this] { Work(); }));
  } catch (const std::system_error&) {
    // The process has reached its thread limit. An install may be under way, and must not unwind
    // (WHOLE). The existing threads, or ParallelFor's caller, do the work instead.
    return;
  }
}

void ThreadPool::Work() {
  MutexLock lock(mutex_);
  while (true) {
    ++idle_threads_;
    wake_.Wait(mutex_, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return stopping_ || !tasks_.empty();
    });
    --idle_threads_;
    if (stopping_) return;
    {
      Task task = std::move(tasks_.front().task);
      tasks_.pop_front();
      lock.Unlock();
      std::move(task)();
    }
    lock.Lock();
  }
}

}  // namespace rdmad
