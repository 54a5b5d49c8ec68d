#include "daemon/engine/landing_pool.h"

#include <algorithm>
#include <utility>

namespace rdmad::engine {

LandingPool::LandingPool(std::shared_ptr<Mailbox> owner)
    : Activity(std::move(owner)), slots_(Callback<size_t>([this](size_t slot) {
        holders_.at(slot).clear();
        slots_.Return(slot);
        Serve();
      })) {}

void LandingPool::Take(const std::string& holder, uint64_t size_bytes, Reply<Slice> reply) {
  Enlist(waiting_, {holder, size_bytes, std::move(reply)}, &Waiter::reply);
  Serve();
}

void LandingPool::Serve() {
  for (auto waiter = waiting_.begin(); waiter != waiting_.end() && slots_.free_slots() > 0;) {
    if (!waiter->reply.abandoned()) {
      if (std::cmp_greater_equal(std::ranges::count(holders_, waiter->holder),
                                 SlotPool::kSlots / 2)) {
        ++waiter;
        continue;
      }
      absl::StatusOr<Slice> slot = slots_.Take(waiter->size_bytes);
      if (slot.ok()) holders_.at(slot->offset_bytes / plan::kMaxPieceBytes) = waiter->holder;
      waiter->reply(std::move(slot));
    }
    waiter = waiting_.erase(waiter);
  }
}

}  // namespace rdmad::engine
