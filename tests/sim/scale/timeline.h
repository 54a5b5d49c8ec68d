#pragma once

#include <cstdint>
#include <deque>
#include <queue>
#include <random>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "daemon/actor/runtime.h"

namespace rdmad::test {

// Simulated time, for all nodes. Unlike SimRuntime it adds no delay of its own: events take no
// time, and run in the order in which they fall due.
class Timeline {
 public:
  using Nanos = int64_t;

  ~Timeline() { Stop(); }

  Nanos now() const { return now_; }
  uint64_t Random() { return random_(); }

  void At(Nanos due, Task task);
  void Next(Task task);  // Ahead of all else.

  // Throws if `done` has not come true within `limit`.
  void RunUntil(absl::FunctionRef<bool()> done, absl::Duration limit);
  void RunFor(absl::Duration duration);

  // Drops every task, now and from now on.
  void Stop();

 private:
  struct Event {
    Nanos due;
    uint64_t serial;
    size_t slot;
    auto operator<=>(const Event&) const = default;
  };

  void Advance();

  Nanos now_ = 0;
  uint64_t serial_ = 0;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  std::deque<Task> ready_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::vector<Task> slots_;
  std::vector<size_t> free_slots_;
  bool stopped_ = false;
};

// How long `bytes` take at a rate.
inline Timeline::Nanos TimeFor(uint64_t bytes, double bytes_per_second) {
  return static_cast<Timeline::Nanos>(static_cast<double>(bytes) * 1e9 / bytes_per_second) + 1;
}

}  // namespace rdmad::test
