#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "tests/sim/scale/timeline.h"

namespace rdmad::test {

class Machine;

// Simulated threads that share a queue. A task keeps its thread for the processor time that it
// really takes, and for whatever else it is charged. What it sets off starts when it has got that
// far.
class Threads {
 public:
  Threads(Timeline& timeline, Machine& machine, int count)
      : timeline_(timeline), machine_(machine), idle_(count) {}

  Machine& machine() const { return machine_; }

  void Post(Task task);
  void Stop() { std::exchange(queue_, {}); }  // After the timeline has.

  // How long they have been busy, all told, since the last call.
  Timeline::Nanos TakeBusyTime() { return std::exchange(busy_, 0); }

  // These are about the task that is running. Outside one, nothing is charged and time stands.
  static const Threads* Current();
  static Timeline::Nanos Clock(const Timeline& timeline);
  static void Charge(Timeline::Nanos time);
  static void Follow(Timeline& timeline, Task task);  // On the same thread, ahead of the queue.

 private:
  void Run(std::vector<Task> tasks);

  Timeline& timeline_;
  Machine& machine_;
  int idle_;
  std::deque<Task> queue_;
  Timeline::Nanos busy_ = 0;
};

}  // namespace rdmad::test
