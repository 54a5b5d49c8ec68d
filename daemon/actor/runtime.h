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
  kBrief,     // Takes less than waking a worker would, so the caller's thread may do it at once.
  kCompute,   // Keeps a core busy: packing, hashing.
  kPlanning,  // The same, perhaps for seconds. Transfers must not wait behind it (ALONE).
  kBlocking,  // Waits for the kernel or a device.
  kStore,     // Waits for the store. If that hangs, other work must go on (ALONE).
  kGpu,       // Waits for a GPU, which can hang too.
};

// All that actors know of time, threads and chance, so that a seeded simulation can replace it.
// Posted tasks and timers run one at a time, on what is called the control thread.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // Thread-safe.
  virtual absl::Time Now() const = 0;
  virtual uint64_t Random() = 0;
  virtual void Post(LaneId lane, Task task) = 0;
  virtual void Offload(Work kind, Task task) = 0;  // Never refused, so fit for completions.
  virtual bool OnControlThread() const = 0;
  Refusals& refusals() { return refusals_; }

  // New work asks first, and may then be dropped unrun once `interest` has expired. A runtime that
  // has no queues needs neither of these.
  virtual bool HasRoomFor(Work /*kind*/) { return true; }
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
