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

// A fixed pool of *slots*, each of which holds one piece in transit, shared by all transfers. The
// pool is outside the memory budget, so a node that is full can still be read from. Its memory is
// allocated on first use. Thread-safe.
class SlotPool : public std::enable_shared_from_this<SlotPool> {
 public:
  static constexpr uint64_t kSlotBytes = plan::kMaxPieceBytes;
  // 64 MiB, which is all that a pool takes outside the memory budget.
  static constexpr size_t kSlotsOnHost = 32;

  explicit SlotPool(size_t slots = kSlotsOnHost);

  // A limit for each peer, so that a stalled peer cannot hold every slot (ALONE).
  size_t most_slots_of_peer() const { return slots_ / 2; }

  uint64_t capacity_bytes() const { return slots_ * kSlotBytes; }

  // The pool's host memory, which the first call allocates.
  absl::StatusOr<SegmentRef> segment();
  // Zero until the host memory is allocated.
  uint64_t size_bytes() const;

  // Answers with `count` slots for a transfer with `peer`, in the order of the requests and perhaps
  // inline. The slots lie in `space`, which must have room for the whole pool, or in host memory if
  // `space` is null. A slot is freed once nothing refers to it.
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
  std::vector<size_t> free_ ABSL_GUARDED_BY(mutex_);        // The last is the most recently used.
  std::vector<std::string> peers_ ABSL_GUARDED_BY(mutex_);  // By slot. Empty for a free slot.
  std::list<Waiter> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::engine
