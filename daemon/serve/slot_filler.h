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

  // The next room of that size, if any is left. It is found again until it is used.
  std::optional<Room> Find(uint64_t size_bytes);

  // The room may have been shortened since it was found.
  void Use(const Room& room);

  // Only once all are used. If a rail fails, `prepared` has that and nothing ready.
  void Offer(const Order& order, const Room& room, std::optional<uint32_t> delta_bytes,
             Prepared& prepared);

 private:
  const Preparation& job_;
  std::vector<uint64_t> used_bytes_;  // This and the next are by slot.
  std::vector<RegionRef> regions_;
  size_t filling_ = 0;
};

}  // namespace rdmad::serve
