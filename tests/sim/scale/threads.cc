#include "tests/sim/scale/threads.h"

#include <algorithm>
#include <ctime>

namespace rdmad::test {
namespace {

Timeline::Nanos Read(clockid_t clock) {
  timespec time = {};
  clock_gettime(clock, &time);
  return (time.tv_sec * 1'000'000'000) + time.tv_nsec;
}

// It stands while other processes have the core. The kernel's own such clock takes longer to read
// than many tasks do to run, so it is read only after a gap that could hide another process.
Timeline::Nanos ProcessorTime() {
  constexpr Timeline::Nanos kShortestTimeSlice = 50'000;
  static Timeline::Nanos wall = 0;
  static Timeline::Nanos time = 0;
  const Timeline::Nanos before = std::exchange(wall, Read(CLOCK_MONOTONIC));
  return time = wall - before < kShortestTimeSlice ? time + (wall - before)
                                                   : std::max(time, Read(CLOCK_THREAD_CPUTIME_ID));
}

struct Turn {
  Timeline::Nanos Taken() const { return ProcessorTime() - began + charged; }

  const Threads* threads;
  Timeline::Nanos began = ProcessorTime();
  Timeline::Nanos charged = 0;
  std::vector<Task> next;
};

// The functions that charge have no argument that could name it.
Turn* running = nullptr;

}  // namespace

const Threads* Threads::Current() { return running == nullptr ? nullptr : running->threads; }

Timeline::Nanos Threads::Clock(const Timeline& timeline) {
  return timeline.now() + (running == nullptr ? 0 : running->Taken());
}

void Threads::Charge(Timeline::Nanos time) {
  if (running != nullptr) running->charged += time;
}

void Threads::Follow(Timeline& timeline, Task task) {
  running == nullptr ? timeline.Next(std::move(task)) : running->next.push_back(std::move(task));
}

void Threads::Post(Task task) {
  timeline_.At(Clock(timeline_), [this, task = std::move(task)]() mutable {
    queue_.push_back(std::move(task));
    if (idle_ == 0) return;
    --idle_;
    Run({});
  });
}

void Threads::Run(std::vector<Task> tasks) {
  if (tasks.empty() && queue_.empty()) {
    ++idle_;
    return;
  }
  if (tasks.empty()) {
    tasks.push_back(std::move(queue_.front()));
    queue_.pop_front();
  }
  Turn turn = {this};
  running = &turn;
  for (Task& task : tasks) std::exchange(task, nullptr)();
  running = nullptr;
  const Timeline::Nanos taken = turn.Taken();
  busy_ += taken;
  timeline_.At(timeline_.now() + taken,
               [this, next = std::move(turn.next)]() mutable { Run(std::move(next)); });
}

}  // namespace rdmad::test
