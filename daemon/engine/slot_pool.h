#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "daemon/actor/reply.h"
#include "daemon/plan/piece.h"
#include "transports/segment.h"

namespace rdmad::engine {

// Fixed room for pieces in transit, shared by all transfers. It is outside the memory budget, so a
// node that is full can still be read from. Its memory is taken on first use. Thread-safe.
class SlotPool : public std::enable_shared_from_this<SlotPool> {
 public:
  static constexpr uint64_t kSlotBytes = plan::kMaxPieceBytes;
  static constexpr size_t kSlotsOnHost = 32;

  explicit SlotPool(size_t slots = kSlotsOnHost);

  // So that a peer which stalls cannot keep them all (ALONE).
  size_t most_slots_of_peer() const { return slots_ / 2; }

  uint64_t capacity_bytes() const { return slots_ * kSlotBytes; }

  // Its host memory, which this takes if it has not yet, and how much has been taken.
  absl::StatusOr<SegmentRef> segment();
  uint64_t size_bytes() const;

  // Answers in turn, perhaps inline, with `count` slots for a transfer with `peer`. They lie in
  // `space`, which has room for all, or else in host memory. Each is free again once nothing refers
  // to it.
  void Take(const std::string& peer, size_t count, SegmentRef space,
            Reply<std::vector<Slice>> reply);

 private:
  struct Waiter {
    std::string peer;
    size_t count = 0;
    SegmentRef space;
    Reply<std::vector<Slice>> reply;
    std::vector<Slice> slots;
  };

  void Return(size_t slot);
  void Serve();
  Slice Lend(const Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t slots_;
  mutable Mutex mutex_;
  SegmentRef segment_ ABSL_GUARDED_BY(mutex_);
  std::vector<size_t> free_ ABSL_GUARDED_BY(mutex_);        // The back one is the warmest.
  std::vector<std::string> peers_ ABSL_GUARDED_BY(mutex_);  // Of the slots that are taken.
  std::list<Waiter> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::engine
