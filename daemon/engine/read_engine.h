#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "daemon/actor/reply.h"
#include "daemon/actor/runtime.h"
#include "daemon/engine/arrival.h"
#include "daemon/engine/registrar.h"
#include "daemon/engine/share.h"

namespace rdmad::engine {

// Reads offered pieces over some rails, checks them, and marks them in their table.
//
// The engine is a state machine with no thread of its own. Each completion steps it, on the thread
// of that rail's port or on the worker that did a check, so the simulation can drive it too. An
// actor starts the engine and gets its report. No piece passes through the control thread.
//
// The engine does not retry. At the first failure it starts no more reads, waits for those under
// way (PINNED), and reports what it saw. Thread-safe.
class ReadEngine : public std::enable_shared_from_this<ReadEngine> {
 public:
  struct Rail {
    Channel* channel = nullptr;  // Not owned. It must stay valid until Stop.
    Striper::Rail guess;
    bool fills_cache = false;  // As in PortInfo.
  };

  struct RailTally {
    uint64_t arrived_bytes = 0;   // Bytes on the wire, checked or not.
    double bytes_per_second = 0;  // Zero if too little has moved to tell.
  };
  using Tally = std::vector<RailTally>;

  // A piece that failed its check, or could not be rebuilt from its delta.
  struct Reject {
    Offer offer;  // For a whole piece, this holds the source's bytes so that they can be rechecked.
    size_t rail = 0;
    absl::Status error;
    bool nic_wrote_to_gpu = false;
  };

  struct Report {
    std::vector<StagedPiece*> arrived;
    std::vector<Reject> rejects;
    absl::Status local_failure;  // Of this node's GPU or memory.
    bool base_lost = false;      // A delta's base was evicted before the delta was read.
  };

  // The callbacks run on any thread, with the engine locked, and should only post messages.
  struct Spec {
    std::vector<Rail> rails;
    size_t ports = 1;    // How many of this node's ports the rails use.
    bool lands = false;  // The rails cannot write to the GPU, so pieces go through the home.
    Windows windows;
    std::shared_ptr<SlotPool> slots;
    std::string source;  // The source's node name.
    PieceTableRef table;
    memory::BufferRef buffer;
    uint64_t total_bytes = 0;    // Of the pieces that will be offered.
    bool needs_credit = false;   // Read only as much as Credit allows.
    Share::Total shares;         // Common to the streams that share the NICs.
    const Feed* feed = nullptr;  // The feed that the pieces belong to.
    std::shared_ptr<std::atomic<uint64_t>> node_bytes;  // Counts the bytes that pass their check.

    std::function<void(std::pair<size_t, absl::Status>)> on_rail_failed;  // Once for each rail.
    // Called after the last read from the source has ended.
    std::function<void(const Tally&)> on_destroyed;
  };

  ReadEngine(Runtime& runtime, std::shared_ptr<gpu::Gpus> gpus, Spec spec, Reply<Report> done);
  ~ReadEngine();

  void Add(std::vector<Offer> offers);

  // Nothing is read into a window of the home until this has been called for it.
  void OpenWindow(size_t index, Registrar::Registered registered);

  // Allows `bytes` more to be read. `spent` is answered once the credit may not cover another
  // piece.
  void Credit(uint64_t bytes, Reply<void> spent);

  // Answers once less than BacklogBytes is queued, or the engine has stopped.
  void WhenHungry(Reply<void> reply);

  // No more offers will come. The engine reports once it has read those that it has.
  void Finish();

  // Starts no more reads. The engine reports once the reads under way have ended.
  void Stop();

  Tally Measure() const;
  RailSet busy_rails() const;

 private:
  enum class State : uint8_t { kOpen, kFinishing, kStopped };

  // Arrivals for the GPU, which takes one batch at a time.
  struct Batch {
    std::vector<Arrival> arrivals;
    uint64_t size_bytes = 0;
    absl::Time since;
    bool holds_slots = false;  // Some are in the source's slots, which the source may need back.
  };

  // The offers that the same rails can read.
  struct Queue {
    std::deque<Offer> offers;
    uint64_t size_bytes = 0;  // On the wire.
  };

  // How a piece is to be read.
  struct Course {
    size_t rail = 0;
    bool lands = false;  // The read goes to the home.
    bool needs_slot = false;
  };

  void Step() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartReads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Course> ChooseCourse(RailSet rails, const Offer& offer) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool StartNext(RailSet rails, Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AskForSlots() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnSlots(absl::StatusOr<std::vector<Slice>> slots);
  void Halt() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { state_ = State::kStopped; }
  void Count(const Arrival& arrival) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Enqueue(Arrival arrival) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartOnHost(std::deque<Arrival>& arrivals) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsBatchDue() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle(Arrival arrival) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void OnRead(const Striper::Flight& flight, Arrival arrival, const absl::Status& result);
  void OnProcessed(std::vector<Arrival> arrivals);

  // Has a worker complete the arrivals. Work::kBrief may run inline, so the lock must not be held
  // for it.
  void Offload(Work kind, std::vector<Arrival> arrivals);

  Runtime& runtime_;
  const std::shared_ptr<gpu::Gpus> gpus_;
  const Spec spec_;
  const memory::Extents extents_;

  mutable Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_) = State::kOpen;
  Striper striper_ ABSL_GUARDED_BY(mutex_);
  Share share_ ABSL_GUARDED_BY(mutex_);
  uint64_t share_bytes_ ABSL_GUARDED_BY(mutex_) = UINT64_MAX;
  std::map<size_t, Registrar::Registered> windows_ ABSL_GUARDED_BY(mutex_);
  std::vector<Slice> slots_ ABSL_GUARDED_BY(mutex_);  // Slots that the next Step uses or returns.
  bool awaits_slots_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<RailSet, Queue> queues_ ABSL_GUARDED_BY(mutex_);
  uint64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t unoffered_bytes_ ABSL_GUARDED_BY(mutex_);
  uint64_t credit_bytes_ ABSL_GUARDED_BY(mutex_);
  RailSet failed_rails_ ABSL_GUARDED_BY(mutex_) = 0;

  size_t reading_ ABSL_GUARDED_BY(mutex_) = 0;
  // Deltas that wait for a worker to rebuild them on the host.
  std::deque<Arrival> unbuilt_ ABSL_GUARDED_BY(mutex_);
  // Whole pieces that wait for a worker to check them on the host.
  std::deque<Arrival> unchecked_ ABSL_GUARDED_BY(mutex_);
  size_t checking_ ABSL_GUARDED_BY(mutex_) = 0;
  Batch batch_ ABSL_GUARDED_BY(mutex_);
  bool gpu_is_checking_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<uint64_t> arrived_bytes_ ABSL_GUARDED_BY(mutex_);  // By rail.
  Report report_ ABSL_GUARDED_BY(mutex_);
  Reply<void> spent_ ABSL_GUARDED_BY(mutex_);
  Reply<void> hungry_ ABSL_GUARDED_BY(mutex_);
  Reply<Report> done_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::engine
