#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "daemon/planner/piece.h"
#include "transports/segment.h"

namespace rdmad {

// The fixed space in which a holder packs strided pieces, shared by all readers. It is outside the
// memory budget, so a node that is full can still be read from. Made on first use.
class PackPool {
 public:
  static constexpr size_t kSlots = 32;

  // Called, on any thread, when the last reference to a slot is gone. It should post a Return.
  using OnIdle = std::function<void(size_t slot)>;

  explicit PackPool(OnIdle on_idle);

  size_t free_slots() const { return free_.size(); }
  uint64_t size_bytes() const { return segment_ == nullptr ? 0 : segment_->size_bytes(); }

  // There must be a free slot.
  absl::StatusOr<Slice> Take(uint64_t size_bytes);
  void Return(size_t slot) { free_.push_back(slot); }

 private:
  const OnIdle on_idle_;
  SegmentRef segment_;
  std::vector<size_t> free_;  // The back one is the warmest.
};

}  // namespace rdmad
