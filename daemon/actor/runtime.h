#pragma once

#include <cstdint>
#include <utility>

#include "absl/time/time.h"
#include "common/check.h"
#include "common/thread_pool.h"
#include "daemon/actor/refusals.h"

namespace rdmad::inline actor {

// Tasks in one lane run in the order of posting. Lanes may interleave in any way.
enum class LaneId : uint64_t {};

// A timer's due time, and a serial number that breaks ties.
using TimerId = std::pair<absl::Time, uint64_t>;

enum class Work : uint8_t {
  kBrief,     // Quicker than waking a worker, so it may run inline.
  kCompute,   // Keeps a core busy: packing, hashing.
  kPlanning,  // Keeps a core busy, perhaps for seconds. Transfers must not queue behind it (ALONE).
  kBlocking,  // Waits for the kernel or a device.
  kStore,     // Waits for the store. If that hangs, other work must go on (ALONE).
  kGpu,       // Waits for a GPU. If that hangs, other work must go on.
};

// The actors' only source of time, threads and randomness, so that a seeded simulation can replace
// all three. Posted tasks and timers run one at a time, on the *control thread*.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // These methods are thread-safe.
  virtual absl::Time Now() const = 0;
  virtual uint64_t Random() = 0;
  virtual void Post(LaneId lane, Task task) = 0;
  virtual void Offload(Work kind, Task task) = 0;  // Never refuses, so completions can use it.
  virtual bool OnControlThread() const = 0;
  Refusals& refusals() { return refusals_; }

  // Whether the queue for `kind` can take new work. The default suits a runtime with no queues.
  virtual bool HasRoomFor(Work /*kind*/) { return true; }
  // Like Offload, but the task may be dropped without running once `interest` has expired.
  virtual void OffloadWhile(const Interest& /*interest*/, Work kind, Task task) {
    Offload(kind, std::move(task));
  }

  // For offloaded work that can use more than one core.
  virtual ThreadPool& compute_pool() = 0;

  // Control thread only.
  virtual LaneId NewLane() = 0;
  virtual TimerId StartTimer(absl::Time due, Task task) = 0;
  virtual void CancelTimer(TimerId id) = 0;

 private:
  Refusals refusals_;
};

// Cancels its timer when destroyed or replaced.
class [[nodiscard]] Timer {
 public:
  Timer() = default;
  Timer(Runtime& runtime, TimerId id) : runtime_(&runtime), id_(std::move(id)) {}
  Timer(Timer&& other) noexcept { *this = std::move(other); }
  Timer& operator=(Timer&& other) noexcept {
    Cancel();
    runtime_ = std::exchange(other.runtime_, nullptr);
    id_ = other.id_;
    return *this;
  }
  ~Timer() { Cancel(); }

  void Cancel() {
    if (runtime_ == nullptr) return;
    RDMAD_CHECK(runtime_->OnControlThread());
    std::exchange(runtime_, nullptr)->CancelTimer(id_);
  }

 private:
  Runtime* runtime_ = nullptr;
  TimerId id_;
};

}  // namespace rdmad::inline actor
