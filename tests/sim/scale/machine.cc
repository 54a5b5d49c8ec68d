#include "tests/sim/scale/machine.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/check.h"

namespace rdmad::test {
namespace {

// The functions that charge have no argument that could name it.
Machine* at_work = nullptr;

}  // namespace

Machine& Machine::AtWork() {
  RDMAD_CHECK(at_work != nullptr);
  return *at_work;
}

void Machine::Charge(Timeline::Nanos time) {
  *worker_ += time;
  usage_.workers += time;
}

void Machine::Post(LaneId /*lane*/, Task task) {
  timeline_.At(at_work == nullptr ? timeline_.now() : *at_work->worker_, Timed(std::move(task)));
}

void Machine::Offload(Work kind, Task task) {
  if (kind == Work::kBrief || kind == Work::kCompute || kind == Work::kPlanning) {
    task = [this, work = std::move(task)]() mutable { Compute(std::move(work)); };
  }
  timeline_.At(at_work == nullptr ? timeline_.now() : *at_work->worker_, std::move(task));
}

bool Machine::OnControlThread() const { return at_work == nullptr; }

TimerId Machine::StartTimer(absl::Time due, Task task) {
  return timeline_.StartTimer(due, Timed(std::move(task)));
}

// The queue is first come, first served, so the work's turn is known as soon as it is queued.
void Machine::Compute(Task task) {
  worker_ = &*std::ranges::min_element(free_at_);
  *worker_ = std::max(*worker_, timeline_.now());
  at_work = this;
  std::exchange(task, nullptr)();
  at_work = nullptr;
}

Task Machine::Timed(Task task) {
  return [this, task = std::move(task)]() mutable {
    const auto start = std::chrono::steady_clock::now();
    std::exchange(task, nullptr)();
    usage_.control += absl::FromChrono(std::chrono::steady_clock::now() - start);
  };
}

}  // namespace rdmad::test
