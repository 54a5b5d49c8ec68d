#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <random>

#include "absl/functional/function_ref.h"
#include "daemon/actor/runtime.h"

namespace rdmad::test {

// A runtime on one thread, in which a seed decides the order of lanes, how long work takes, and
// every random number. Time moves only as tasks run.
class SimRuntime final : public Runtime {
 public:
  explicit SimRuntime(uint64_t seed) : random_(seed) {}
  ~SimRuntime() override { Stop(); }

  absl::Time Now() const override { return now_; }
  uint64_t Random() override { return random_(); }
  void Post(LaneId lane, Task task) override;
  void Offload(Work kind, Task task) override;
  bool OnControlThread() const override { return !on_worker_; }
  ThreadPool& compute_pool() override { return no_threads_; }
  LaneId NewLane() override { return LaneId{++lanes_made_}; }
  TimerId StartTimer(absl::Time due, Task task) override;
  void CancelTimer(TimerId id) override { timers_.erase(id); }

  // Runs `task` after a random delay of up to `most`.
  TimerId Later(absl::Duration most, Task task);

  // Returns whether `done` came true within `limit` of simulated time.
  bool RunUntil(absl::FunctionRef<bool()> done, absl::Duration limit);
  void RunFor(absl::Duration duration);

  // When the last of the timers is due. There must be one.
  absl::Time last_due() const { return timers_.rbegin()->first.first; }

  // Drops every task, now and from now on.
  void Stop();

  // From now on, work of that kind never starts.
  void Hang(Work kind) { hung_kind_ = kind; }

  // To actors, on all nodes.
  uint64_t messages_posted() const { return messages_posted_; }

  // A hash of everything that has happened, and when.
  uint64_t trace() const { return trace_; }
  void Trace(uint64_t event);

 private:
  // Returns false if there is nothing to do before `limit`.
  bool Step(absl::Time limit);

  std::mt19937_64 random_;
  absl::Time now_ = absl::UnixEpoch();
  ThreadPool no_threads_{"", 0};
  uint64_t lanes_made_ = 0;
  uint64_t messages_posted_ = 0;
  uint64_t timers_started_ = 0;
  std::map<LaneId, std::deque<Task>> lanes_;  // None is empty.
  std::map<TimerId, Task> timers_;
  uint64_t trace_ = 0;
  std::optional<Work> hung_kind_;
  bool on_worker_ = false;  // Offloaded work is running.
  bool stopped_ = false;
};

}  // namespace rdmad::test
