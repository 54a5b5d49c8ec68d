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
// It is a state machine with no thread of its own. Each completion steps it, on the thread of that
// rail's port or on the worker that did a check, and so does the simulation. An actor starts it and
// hears how it ended, and nothing in between passes through the control thread.
//
// It decides nothing. At the first failure it starts no more reads, waits for those under way
// (PINNED), and reports what it saw. Thread-safe.
class ReadEngine : public std::enable_shared_from_this<ReadEngine> {
 public:
  struct Rail {
    Channel* channel = nullptr;  // It must last until Stop, since a read may not own it.
    Striper::Rail guess;
    bool fills_cache = false;  // As in PortInfo.
  };

  struct RailTally {
    uint64_t arrived_bytes = 0;   // On the wire, checked or not.
    double bytes_per_second = 0;  // Zero if too little has moved to tell.
  };
  using Tally = std::vector<RailTally>;

  // A piece that failed its check, or could not be rebuilt from its delta.
  struct Reject {
    Offer offer;  // For a whole piece, it keeps the source's bytes there to be looked at again.
    size_t rail = 0;
    absl::Status error;
    bool nic_wrote_to_gpu = false;
  };

  struct Report {
    std::vector<StagedPiece*> arrived;
    std::vector<Reject> rejects;
    absl::Status local_failure;  // Of this node's GPU or memory.
    bool base_lost = false;      // An earlier version went before the delta against it was read.
  };

  // The functions are called on any thread, with the engine locked, and should only post.
  struct Spec {
    std::vector<Rail> rails;
    size_t ports = 1;    // That the rails use on this node.
    bool lands = false;  // They cannot write to the GPU, so pieces come by way of their home.
    Windows windows;
    std::shared_ptr<SlotPool> slots;
    std::string source;  // Its node.
    PieceTableRef table;
    memory::BufferRef buffer;
    uint64_t total_bytes = 0;    // Of the pieces that will be offered.
    bool needs_credit = false;   // It then reads only as much as Credit allows.
    Share::Total shares;         // Of the streams that it shares the NICs with.
    const Feed* feed = nullptr;  // That of its pieces.
    std::shared_ptr<std::atomic<uint64_t>> node_bytes;  // It adds what passes its check.

    std::function<void(std::pair<size_t, absl::Status>)> on_rail_failed;  // Once for each rail.
    std::function<void(const Tally&)> on_destroyed;  // Nothing is reading from the source by then.
  };

  ReadEngine(Runtime& runtime, std::shared_ptr<gpu::Gpus> gpus, Spec spec, Reply<Report> done);
  ~ReadEngine();

  void Add(std::vector<Offer> offers);

  // Nothing is read into a window of the home until this has been called for it.
  void OpenWindow(size_t index, Registrar::Registered registered);

  // `spent` is answered once what is left may not pay for another piece.
  void Credit(uint64_t bytes, Reply<void> spent);

  // Answers once it has less than BacklogBytes still to start on, or has stopped.
  void WhenHungry(Reply<void> reply);

  // It ends when it has read what it has been offered.
  void Finish();

  // It starts no more reads, and ends when those under way have.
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
    bool holds_slots = false;  // Of the source's, which may be waiting for them.
  };

  // The offers that the same rails can read.
  struct Queue {
    std::deque<Offer> offers;
    uint64_t size_bytes = 0;  // On the wire.
  };

  // How a piece is to be read.
  struct Course {
    size_t rail = 0;
    bool lands = false;  // In the home.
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

  // Has a worker complete them. With kBrief, the lock must not be held.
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
  std::vector<Slice> slots_ ABSL_GUARDED_BY(mutex_);  // Only from their arrival to the next step.
  bool awaits_slots_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<RailSet, Queue> queues_ ABSL_GUARDED_BY(mutex_);
  uint64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t unoffered_bytes_ ABSL_GUARDED_BY(mutex_);
  uint64_t credit_bytes_ ABSL_GUARDED_BY(mutex_);
  RailSet failed_rails_ ABSL_GUARDED_BY(mutex_) = 0;

  size_t reading_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Arrival> unbuilt_ ABSL_GUARDED_BY(mutex_);  // Deltas. These three are for the host.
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
