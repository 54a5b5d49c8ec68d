#include "daemon/actor/thread_runtime.h"

#include <future>

#include "common/clock.h"
#include "common/random.h"

namespace rdmad::inline actor {
namespace {

// Threads start only on demand, so these limits can be generous. A hundred pairs of ports may each
// block for a second on ARP.
constexpr int kBlockingThreads = 128;
constexpr int kStoreThreads = 32;
constexpr int kGpuThreads = 256;  // Enough that one slow GPU's jobs cannot occupy them all.

// The runtime whose control thread this is.
thread_local const ThreadRuntime* controlled_runtime = nullptr;

}  // namespace

ThreadRuntime::ThreadRuntime(int compute_threads)
    : compute_("rdmad-compute", compute_threads),
      planning_("rdmad-planning", compute_threads),
      blocking_("rdmad-blocking", kBlockingThreads),
      store_("rdmad-store", kStoreThreads),
      gpu_("rdmad-gpu", kGpuThreads),
      thread_(StartThread("rdmad-control", [this] { Loop(); })) {}

absl::Time ThreadRuntime::Now() const { return MonotonicNow(); }

uint64_t ThreadRuntime::Random() { return SecureRandom(); }

void ThreadRuntime::Post(LaneId /*lane*/, Task task) {
  {
    const MutexLock lock(mutex_);
    if (stopping_) return;
    tasks_.push_back(std::move(task));
  }
  wake_.NotifyOne();
}

void ThreadRuntime::Offload(Work kind, Task task) {
  if (kind == Work::kBrief) return std::move(task)();
  PoolFor(kind).Post(std::move(task));
}

bool ThreadRuntime::OnControlThread() const {
  if (controlled_runtime == this) return true;
  // After Stop, any thread may destroy a dropped task, and with it the timers and activities that
  // the task owns. So every thread then counts as the control thread.
  const MutexLock lock(mutex_);
  return stopping_;
}

bool ThreadRuntime::HasRoomFor(Work kind) {
  return kind == Work::kBrief || PoolFor(kind).HasRoom();
}

void ThreadRuntime::OffloadWhile(const Interest& interest, Work kind, Task task) {
  if (kind == Work::kBrief) return std::move(task)();
  PoolFor(kind).Post(std::move(task), interest);
}

ThreadPool& ThreadRuntime::PoolFor(Work kind) {
  if (kind == Work::kPlanning) return planning_;
  if (kind == Work::kStore) return store_;
  if (kind == Work::kGpu) return gpu_;
  return kind == Work::kBlocking ? blocking_ : compute_;
}

TimerId ThreadRuntime::StartTimer(absl::Time due, Task task) {
  return timers_.emplace(TimerId{due, ++timers_started_}, std::move(task)).first->first;
}

void ThreadRuntime::RunAndWait(Task task) {
  std::packaged_task<void()> job([&task] { std::move(task)(); });
  const std::future<void> finished = job.get_future();
  Post({}, std::move(job));
  finished.wait();
}

void ThreadRuntime::Stop() {
  std::deque<Task> dropped;  // Destroyed without the lock: a task's destructor may post.
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    dropped.swap(tasks_);
  }
  wake_.NotifyOne();
  if (thread_.joinable()) thread_.join();
  compute_.Stop();
  planning_.Stop();
  blocking_.Stop();
  store_.Stop();
  gpu_.Stop();
}

void ThreadRuntime::Loop() {
  controlled_runtime = this;
  std::deque<Task> batch;
  while (true) {
    {
      const MutexLock lock(mutex_);
      const absl::Duration sleep =
          timers_.empty() ? absl::Hours(1) : timers_.begin()->first.first - Now();
      wake_.WaitFor(mutex_, sleep, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return stopping_ || !tasks_.empty();
      });
      if (stopping_) return;
      batch.swap(tasks_);
    }
    for (; !batch.empty(); batch.pop_front()) std::move(batch.front())();
    RunDueTimers();
  }
}

void ThreadRuntime::RunDueTimers() {
  const absl::Time now = Now();
  while (!timers_.empty() && timers_.begin()->first.first <= now) {
    std::move(timers_.extract(timers_.begin()).mapped())();
  }
}

}  // namespace rdmad::inline actor
