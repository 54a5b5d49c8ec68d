#include "tests/sim/sim_runtime.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace rdmad::test {

void SimRuntime::Post(LaneId lane, Task task) {
  ++messages_posted_;
  if (!stopped_) lanes_[lane].push_back(std::move(task));
}

void SimRuntime::Offload(Work kind, Task task) {
  Task work = [this, task = std::move(task)]() mutable {
    const absl::Cleanup restore = [this, was = std::exchange(on_worker_, true)] {
      on_worker_ = was;
    };
    std::exchange(task, nullptr)();
  };
  if (kind == Work::kBrief) return std::move(work)();
  if (kind == hung_kind_) {
    StartTimer(absl::InfiniteFuture(), std::move(work));
    return;
  }
  Later(absl::Milliseconds(kind == Work::kCompute || kind == Work::kPlanning ? 1 : 5),
        std::move(work));
}

TimerId SimRuntime::StartTimer(absl::Time due, Task task) {
  const TimerId id = {due, ++timers_started_};
  if (!stopped_) timers_.emplace(id, std::move(task));
  return id;
}

TimerId SimRuntime::Later(absl::Duration most, Task task) {
  return StartTimer(now_ + (most * static_cast<int64_t>(Random() % 1000) / 1000), std::move(task));
}

bool SimRuntime::RunUntil(absl::FunctionRef<bool()> done, absl::Duration limit) {
  const absl::Time end = now_ + limit;
  while (!done()) {
    if (!Step(end)) return false;
  }
  return true;
}

void SimRuntime::RunFor(absl::Duration duration) {
  RunUntil([] { return false; }, duration);
}

void SimRuntime::Stop() {
  stopped_ = true;
  // Moved out first, because a task's destructor may post or cancel.
  const auto lanes = std::exchange(lanes_, {});
  const auto timers = std::exchange(timers_, {});
}

void SimRuntime::Trace(uint64_t event) {
  for (const uint64_t word : {event, static_cast<uint64_t>(absl::ToUnixNanos(now_))}) {
    trace_ = std::rotl((trace_ ^ word) * 0x9E3779B97F4A7C15U, 29);
  }
}

bool SimRuntime::Step(absl::Time limit) {
  const absl::Time next_timer =
      timers_.empty() ? absl::InfiniteFuture() : timers_.begin()->first.first;
  if (lanes_.empty()) now_ = std::max(now_, std::min(next_timer, limit));
  if (now_ >= limit) return false;

  Task task;
  const size_t choice = Random() % (lanes_.size() + (next_timer <= now_ ? 1 : 0));
  if (choice == lanes_.size()) {
    Trace(timers_.begin()->first.second);
    task = std::move(timers_.extract(timers_.begin()).mapped());
  } else {
    const auto lane = std::next(lanes_.begin(), static_cast<std::ptrdiff_t>(choice));
    Trace(static_cast<uint64_t>(lane->first));
    task = std::move(lane->second.front());
    lane->second.pop_front();
    if (lane->second.empty()) lanes_.erase(lane);
  }
  now_ += absl::Microseconds(1 + (Random() % 20));
  std::move(task)();
  return true;
}

}  // namespace rdmad::test
