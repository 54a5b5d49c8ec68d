#include "tests/sim/scale/timeline.h"

#include <stdexcept>

namespace rdmad::test {

void Timeline::At(Nanos due, Task task) {
  if (stopped_) return;
  if (due <= now_) return ready_.push_back(std::move(task));
  if (free_slots_.empty()) {
    free_slots_.push_back(slots_.size());
    slots_.emplace_back();
  }
  events_.push({due, ++serial_, free_slots_.back()});
  slots_[free_slots_.back()] = std::move(task);
  free_slots_.pop_back();
}

void Timeline::Next(Task task) {
  if (!stopped_) ready_.push_front(std::move(task));
}

void Timeline::RunUntil(absl::FunctionRef<bool()> done, absl::Duration limit) {
  const Nanos end = now_ + absl::ToInt64Nanoseconds(limit);
  while (!done()) {
    if (now_ > end) throw std::runtime_error("the simulation made no progress");
    if (ready_.empty()) Advance();
    Task task = std::move(ready_.front());
    ready_.pop_front();
    std::move(task)();
  }
}

void Timeline::RunFor(absl::Duration duration) {
  bool over = false;
  At(now_ + absl::ToInt64Nanoseconds(duration), [&over] { over = true; });
  RunUntil([&] { return over; }, duration);
}

void Timeline::Stop() {
  stopped_ = true;
  // Moved out first, because a task's destructor may post.
  const auto ready = std::exchange(ready_, {});
  const auto slots = std::exchange(slots_, {});
}

void Timeline::Advance() {
  if (events_.empty()) throw std::runtime_error("the simulation has stopped");
  now_ = events_.top().due;
  ready_.push_back(std::move(slots_[events_.top().slot]));
  free_slots_.push_back(events_.top().slot);
  events_.pop();
}

}  // namespace rdmad::test
