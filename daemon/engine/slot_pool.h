#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "daemon/plan/piece.h"
#include "transports/segment.h"

namespace rdmad::engine {

// Fixed room for pieces in transit, shared by all transfers. It is outside the memory budget, so a
// node that is full can still be read from. Made on first use.
class SlotPool {
 public:
  static constexpr size_t kSlots = 32;
  static constexpr uint64_t kSizeBytes = kSlots * plan::kMaxPieceBytes;

  // Called, on any thread, when the last reference to a slot is gone. It should post a Return.
  using OnIdle = std::function<void(size_t slot)>;

  explicit SlotPool(OnIdle on_idle);

  size_t free_slots() const { return free_.size(); }
  uint64_t size_bytes() const { return segment_ == nullptr ? 0 : segment_->size_bytes(); }

  absl::StatusOr<SegmentRef> segment();

  // There must be a free slot. It lies in `space`, of kSizeBytes, or by default in host memory.
  absl::StatusOr<Slice> Take(uint64_t size_bytes, SegmentRef space = nullptr);
  void Return(size_t slot) { free_.push_back(slot); }

 private:
  const OnIdle on_idle_;
  SegmentRef segment_;
  std::vector<size_t> free_;  // The back one is the warmest.
};

}  // namespace rdmad::engine
