#include "tests/sim/scale/machine.h"

#include <algorithm>
#include <utility>

#include "common/check.h"

namespace rdmad::test {

Machine::Machine(Timeline& timeline, const Hardware& hardware)
    : timeline_(timeline),
      hardware_(hardware),
      control_(timeline, *this, 1),
      workers_(timeline, *this, hardware.workers),
      planners_(timeline, *this, hardware.workers),
      gpu_free_at_(hardware.gpus) {
  for (int rail = 0; rail < hardware.rails; ++rail) ports_.emplace_back(timeline, *this, 1);
}

Machine& Machine::AtWork() {
  RDMAD_CHECK(Threads::Current() != nullptr);
  return Threads::Current()->machine();
}

// Streams that wait together get the same turn, and then work one after another.
void Machine::WaitForGpu(int gpu, Timeline::Nanos work) {
  ++gpu_waits_;
  const Timeline::Nanos now = Threads::Clock(timeline_);
  Timeline::Nanos& free_at = gpu_free_at_.at(gpu);
  free_at = std::max(free_at, now + absl::ToInt64Nanoseconds(hardware_.gpu_wait)) + work;
  Threads::Charge(free_at - now);
}

Machine::Usage Machine::TakeUsage() {
  Usage usage = {.control = control_.TakeBusyTime(),
                 .workers = workers_.TakeBusyTime(),
                 .gpu_waits = std::exchange(gpu_waits_, 0)};
  for (Threads& port : ports_) usage.ports += port.TakeBusyTime();
  return usage;
}

void Machine::Stop() {
  for (Threads* threads : {&control_, &workers_, &planners_}) threads->Stop();
  for (Threads& port : ports_) port.Stop();
  std::exchange(timers_, {});
}

void Machine::Offload(Work kind, Task task) {
  if (kind == Work::kBrief) return Threads::Follow(timeline_, std::move(task));
  (kind == Work::kPlanning ? planners_ : workers_).Post(std::move(task));
}

// The ranks run outside any thread, and nodes may share an actor.
bool Machine::OnControlThread() const {
  return Threads::Current() == nullptr || Threads::Current() == &AtWork().control_;
}

// A timer can be cancelled until its turn on the control thread.
TimerId Machine::StartTimer(absl::Time due, Task task) {
  const uint64_t serial = ++timers_started_;
  timers_[serial] = std::move(task);
  timeline_.At(absl::ToUnixNanos(due), [this, serial] {
    if (!timers_.contains(serial)) return;
    control_.Post([this, serial] {
      if (auto timer = timers_.extract(serial)) std::move(timer.mapped())();
    });
  });
  return {due, serial};
}

}  // namespace rdmad::test
