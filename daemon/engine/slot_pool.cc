#include "daemon/engine/slot_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/check.h"
#include "common/status.h"

namespace rdmad::engine {

SlotPool::SlotPool(size_t slots) : slots_(slots), free_(slots), peers_(slots) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

absl::StatusOr<SegmentRef> SlotPool::segment() {
  const MutexLock lock(mutex_);
  if (segment_ == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(segment_, Segment::Create(Segment::kUnlisted, slots_ * kSlotBytes));
  }
  return segment_;
}

uint64_t SlotPool::size_bytes() const {
  const MutexLock lock(mutex_);
  return segment_ == nullptr ? 0 : segment_->size_bytes();
}

void SlotPool::Take(const std::string& peer, size_t count, SegmentRef space,
                    Reply<std::vector<Slice>> reply) {
  RDMAD_CHECK(count <= most_slots_of_peer());
  if (count == 0) return reply(std::vector<Slice>());
  absl::StatusOr<SegmentRef> memory = space != nullptr ? std::move(space) : segment();
  if (!memory.ok()) return reply(memory.status());
  {
    const MutexLock lock(mutex_);
    waiting_.push_back({peer, count, *std::move(memory), std::move(reply)});
  }
  Serve();
}

void SlotPool::Return(size_t slot) {
  {
    const MutexLock lock(mutex_);
    peers_.at(slot).clear();
    free_.push_back(slot);
  }
  Serve();
}

void SlotPool::Serve() {
  std::list<Waiter> served;  // Answered without the lock, since they may return slots at once.
  {
    const MutexLock lock(mutex_);
    bool is_exhausted = false;
    std::vector<absl::string_view> at_their_limit;
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      const auto waiter = next++;
      if (!waiter->reply.abandoned()) {
        if (is_exhausted || std::ranges::count(at_their_limit, waiter->peer) > 0) continue;
        if (std::ranges::count(peers_, waiter->peer) + waiter->count > most_slots_of_peer()) {
          at_their_limit.push_back(waiter->peer);
          continue;
        }
        is_exhausted = waiter->count > free_.size();
        if (is_exhausted) continue;
        while (waiter->slots.size() < waiter->count) waiter->slots.push_back(Lend(*waiter));
      }
      served.splice(served.end(), waiting_, waiter);
    }
  }
  for (Waiter& waiter : served) {
    if (!waiter.slots.empty()) waiter.reply(std::move(waiter.slots));
  }
}

Slice SlotPool::Lend(const Waiter& waiter) {
  const size_t slot = free_.back();
  free_.pop_back();
  peers_.at(slot) = waiter.peer;
  const auto give_back = [space = waiter.space, pool = weak_from_this(), slot](Segment*) {
    if (const std::shared_ptr<SlotPool> open = pool.lock()) open->Return(slot);
  };
  return {SegmentRef(waiter.space.get(), give_back), slot * kSlotBytes, kSlotBytes};
}

}  // namespace rdmad::engine
