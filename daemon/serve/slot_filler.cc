#include "daemon/serve/slot_filler.h"

namespace rdmad::serve {

std::optional<SlotFiller::Room> SlotFiller::Find(uint64_t size_bytes) {
  for (; filling_ < job_.slots.size(); ++filling_) {
    const Slice& slot = job_.slots[filling_];
    const uint64_t start = RoundUp(used_bytes_[filling_], kSlotAlignmentBytes);
    if (slot.Contains(start, size_bytes)) return Room{filling_, slot.Part(start, size_bytes)};
  }
  return std::nullopt;
}

void SlotFiller::Use(const Room& room) {
  used_bytes_[room.slot] =
      room.slice.offset_bytes + room.slice.size_bytes - job_.slots[room.slot].offset_bytes;
}

void SlotFiller::Offer(const Order& order, const Room& room, std::optional<uint32_t> delta_bytes,
                       Prepared& prepared) {
  const Slice& slot = job_.slots[room.slot];
  RegionRef& region = regions_[room.slot];
  if (region == nullptr) {
    region = Expose(job_.ports, job_.slot_rails, slot.Part(0, used_bytes_[room.slot]),
                    /*is_slot=*/true, prepared.obstacle);
  }
  if (region == nullptr) return prepared.ready.clear();
  prepared.ready.push_back({order.index, order.checksum.value(), delta_bytes, region,
                            room.slice.offset_bytes - slot.offset_bytes,
                            delta_bytes ? *delta_bytes : order.size_bytes});
}

}  // namespace rdmad::serve
