#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "daemon/engine/offer.h"
#include "daemon/gpu/gpus.h"

// What a reader does with a piece between its read and its use. It blocks.

namespace rdmad::engine {

struct Arrival {
  Offer offer;
  size_t rail = 0;
  Slice target;
  Slice via;   // Where the transport puts what it reads: in the target, or in a slot.
  Slice base;  // For a delta. It is held from before the read.

  std::optional<uint64_t> checksum;  // Of the target, once it has been taken.
  absl::Status result;               // DATA_LOSS if it is not what its holder hashed.

  bool is_placed() const { return base.segment == nullptr && via.segment == target.segment; }
};

// Makes the target what was offered, by a copy from a slot or by applying a delta, and lets go of
// both. It takes the checksum too, where that costs no second pass.
void Place(gpu::Gpus& gpus, Arrival& arrival);

// Compares each target, where it will be installed from, with its holder's checksum (CHECKED). They
// must be placed, and of one segment. On a GPU this is one launch.
void Check(std::span<Arrival> arrivals);

}  // namespace rdmad::engine
