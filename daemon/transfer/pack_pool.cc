#include "daemon/transfer/pack_pool.h"

#include <numeric>
#include <utility>

#include "common/check.h"
#include "common/status.h"

namespace rdmad {

PackPool::PackPool(OnIdle on_idle) : on_idle_(std::move(on_idle)), free_(kSlots) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

absl::StatusOr<Slice> PackPool::Take(uint64_t size_bytes) {
  RDMAD_CHECK(!free_.empty() && size_bytes <= kMaxPieceBytes);
  if (segment_ == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(segment_, Segment::Create(0, kSlots * kMaxPieceBytes));
  }
  const size_t slot = free_.back();
  free_.pop_back();
  SegmentRef reference(segment_.get(),
                       [owner = segment_, on_idle = on_idle_, slot](Segment*) { on_idle(slot); });
  return Slice{std::move(reference), slot * kMaxPieceBytes, size_bytes};
}

}  // namespace rdmad
