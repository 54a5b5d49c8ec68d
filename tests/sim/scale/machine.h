#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tests/sim/scale/hardware.h"
#include "tests/sim/scale/threads.h"

namespace rdmad::test {

// One node's threads and GPUs.
class Machine final : public Runtime {
 public:
  // How long each was busy.
  struct Usage {
    Timeline::Nanos control = 0;
    Timeline::Nanos ports = 0;  // All of their threads together, and so for the workers.
    Timeline::Nanos workers = 0;
    uint64_t gpu_waits = 0;
  };

  Machine(Timeline& timeline, const Hardware& hardware);

  // The one whose task is running. There must be one.
  static Machine& AtWork();

  const Hardware& hardware() const { return hardware_; }
  Threads& port(int rail) { return ports_[rail]; }

  // Charges the running task for one wait, until that GPU has had its turn and worked for that
  // long.
  void WaitForGpu(int gpu, Timeline::Nanos work);

  // Since the last call.
  Usage TakeUsage();
  void Stop();

  absl::Time Now() const override { return absl::FromUnixNanos(timeline_.now()); }
  uint64_t Random() override { return timeline_.Random(); }
  void Post(LaneId /*lane*/, Task task) override { control_.Post(std::move(task)); }
  void Offload(Work kind, Task task) override;
  bool OnControlThread() const override;
  ThreadPool& compute_pool() override { return no_threads_; }
  LaneId NewLane() override { return {}; }
  TimerId StartTimer(absl::Time due, Task task) override;
  void CancelTimer(TimerId id) override { timers_.erase(id.second); }

 private:
  Timeline& timeline_;
  const Hardware& hardware_;
  ThreadPool no_threads_{"", 0};
  Threads control_;
  std::deque<Threads> ports_;
  Threads workers_;
  Threads planners_;
  absl::flat_hash_map<uint64_t, Task> timers_;  // By serial number.
  uint64_t timers_started_ = 0;
  uint64_t gpu_waits_ = 0;
  std::vector<Timeline::Nanos> gpu_free_at_;
};

}  // namespace rdmad::test
