#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/serve/preparation.h"

namespace rdmad::serve {

// Lays pieces and deltas into a job's slots, in order, and offers them from there.
class SlotFiller {
 public:
  struct Room {
    size_t slot = 0;
    Slice slice;
  };

  // `job` must outlive this.
  explicit SlotFiller(const Preparation& job)
      : job_(job), used_bytes_(job.slots.size()), regions_(job.slots.size()) {}

  // Returns the next free room of that size, if any is left. The room stays free until Use is
  // called.
  std::optional<Room> Find(uint64_t size_bytes);

  // Takes a room from Find, which the caller may have shortened.
  void Use(const Room& room);

  // Call only after the last Use. If a rail fails, sets `prepared.obstacle` and clears
  // `prepared.ready`.
  void Offer(const Order& order, const Room& room, std::optional<uint32_t> delta_bytes,
             Prepared& prepared);

 private:
  const Preparation& job_;
  std::vector<uint64_t> used_bytes_;  // By slot.
  // By slot. Null until the slot is exposed.
  std::vector<RegionRef> regions_;
  size_t filling_ = 0;
};

}  // namespace rdmad::serve
