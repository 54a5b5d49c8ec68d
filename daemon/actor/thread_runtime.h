#pragma once

#include <deque>
#include <map>
#include <thread>

#include "common/mutex.h"
#include "daemon/actor/runtime.h"

namespace rdmad::inline actor {

// The real runtime: one control thread, and worker pools beside it. Weights never pass through
// the control thread, so one is enough.
class ThreadRuntime final : public Runtime {
 public:
  explicit ThreadRuntime(int compute_threads);
  ~ThreadRuntime() override { Stop(); }

  absl::Time Now() const override;
  uint64_t Random() override;
  void Post(LaneId lane, Task task) override;
  void Offload(Work kind, Task task) override;
  bool OnControlThread() const override;
  bool HasRoomFor(Work kind) override;
  void OffloadWhile(const Interest& interest, Work kind, Task task) override;
  ThreadPool& compute_pool() override { return compute_; }
  LaneId NewLane() override { return {}; }  // One queue serves all lanes.
  TimerId StartTimer(absl::Time due, Task task) override;
  void CancelTimer(TimerId id) override { timers_.erase(id); }

  // Runs `task` on the control thread and waits for it. Not for use on that thread.
  void RunAndWait(Task task);

  // Ends all threads. Tasks that have not started, and any posted later, are dropped.
  void Stop();

 private:
  ThreadPool& PoolFor(Work kind);
  void Loop();
  void RunDueTimers();

  ThreadPool compute_;
  ThreadPool planning_;
  ThreadPool blocking_;
  ThreadPool store_;
  ThreadPool gpu_;
  std::map<TimerId, Task> timers_;
  uint64_t timers_started_ = 0;

  mutable Mutex mutex_;
  CondVar wake_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace rdmad::inline actor
