#pragma once

#include <cstdint>
#include <deque>
#include <utility>

#include "daemon/actor/actor.h"
#include "daemon/transfer/slot_pool.h"

namespace rdmad {

// Host memory in which pieces land on their way to a GPU that their transport cannot write to.
// While one is copied on, others arrive.
class LandingPool final : public Activity {
 public:
  explicit LandingPool(std::shared_ptr<Mailbox> owner);

  absl::StatusOr<SegmentRef> segment() { return slots_.segment(); }
  uint64_t size_bytes() const { return slots_.size_bytes(); }

  // Answers in turn, as slots come free.
  void Take(uint64_t size_bytes, Reply<Slice> reply);

 private:
  void Serve();

  SlotPool slots_;
  std::deque<std::pair<uint64_t, Reply<Slice>>> waiting_;
};

}  // namespace rdmad
