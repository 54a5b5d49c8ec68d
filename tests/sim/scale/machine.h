#pragma once

#include <vector>

#include "tests/sim/scale/hardware.h"
#include "tests/sim/scale/timeline.h"

namespace rdmad::test {

// One node's threads. Compute work waits its turn for a worker, which it then keeps for as long as
// it has been charged. What it posts arrives when it would have got that far. Nothing else takes
// simulated time, but the real time that the control thread takes is counted.
class Machine final : public Runtime {
 public:
  struct Usage {
    absl::Duration control;  // Real.
    Timeline::Nanos workers = 0;
  };

  Machine(Timeline& timeline, const Hardware& hardware)
      : timeline_(timeline), hardware_(hardware), free_at_(hardware.workers) {}

  // The one whose compute work is running. There must be one.
  static Machine& AtWork();

  const Hardware& hardware() const { return hardware_; }
  void Charge(Timeline::Nanos time);

  // Since the last call.
  Usage TakeUsage() { return std::exchange(usage_, {}); }

  absl::Time Now() const override { return absl::FromUnixNanos(timeline_.now()); }
  uint64_t Random() override { return timeline_.Random(); }
  void Post(LaneId lane, Task task) override;
  void Offload(Work kind, Task task) override;
  bool OnControlThread() const override;
  ThreadPool& compute_pool() override { return no_threads_; }
  LaneId NewLane() override { return {}; }
  TimerId StartTimer(absl::Time due, Task task) override;
  void CancelTimer(TimerId id) override { timeline_.CancelTimer(id); }

 private:
  void Compute(Task task);
  Task Timed(Task task);

  Timeline& timeline_;
  const Hardware& hardware_;
  ThreadPool no_threads_{"", 0};
  std::vector<Timeline::Nanos> free_at_;  // By worker.
  Timeline::Nanos* worker_ = nullptr;     // That of the work that is running.
  Usage usage_;
};

}  // namespace rdmad::test
