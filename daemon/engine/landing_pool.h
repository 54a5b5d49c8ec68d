#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/engine/slot_pool.h"

namespace rdmad::engine {

// Host memory in which pieces land on their way to a GPU that their transport cannot write to.
// While one is copied on, others arrive.
class LandingPool final : public Activity {
 public:
  explicit LandingPool(std::shared_ptr<Mailbox> owner);

  absl::StatusOr<SegmentRef> segment() { return slots_.segment(); }
  uint64_t size_bytes() const { return slots_.size_bytes(); }

  // Answers in turn, as slots come free. A holder that stalls cannot keep them all (ALONE).
  void Take(const std::string& holder, uint64_t size_bytes, Reply<Slice> reply);

 private:
  struct Waiter {
    std::string holder;
    uint64_t size_bytes = 0;
    Reply<Slice> reply;
  };

  void Serve();

  SlotPool slots_;
  std::array<std::string, SlotPool::kSlots> holders_;  // Of the slots that are taken.
  std::list<Waiter> waiting_;
};

}  // namespace rdmad::engine
