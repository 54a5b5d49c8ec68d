#include "daemon/engine/slot_pool.h"

#include <numeric>
#include <utility>

#include "common/check.h"
#include "common/status.h"

namespace rdmad::engine {

SlotPool::SlotPool(OnIdle on_idle) : on_idle_(std::move(on_idle)), free_(kSlots) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

absl::StatusOr<SegmentRef> SlotPool::segment() {
  if (segment_ == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(segment_, Segment::Create(Segment::kUnlisted, kSizeBytes));
  }
  return segment_;
}

absl::StatusOr<Slice> SlotPool::Take(uint64_t size_bytes, SegmentRef space) {
  RDMAD_CHECK(!free_.empty() && size_bytes <= plan::kMaxPieceBytes);
  if (space == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(space, segment());
  }
  const size_t slot = free_.back();
  free_.pop_back();
  SegmentRef reference(space.get(), [space, on_idle = on_idle_, slot](Segment*) { on_idle(slot); });
  return Slice{std::move(reference), slot * plan::kMaxPieceBytes, size_bytes};
}

}  // namespace rdmad::engine
