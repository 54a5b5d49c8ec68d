#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "daemon/engine/offer.h"
#include "daemon/gpu/gpus.h"
#include "daemon/memory/buffer.h"

// The reader's work on a piece after it is read and before it is used. These functions block.
namespace rdmad::engine {

struct Arrival {
  Offer offer;
  size_t rail = 0;
  Slice target;
  Slice via;   // Where the read lands: `target`, or the same range of the buffer's home.
  Slice slot;  // If the NIC could not register `via`, the read goes to this slot first.
  memory::BufferRange base;  // The base of a delta, held from before the read.
  absl::Status result;       // DATA_LOSS if the checksum differs from the holder's.

  // A piece that lands in the home on its way to a GPU is first checked there, if it occupies one
  // of its source's slots. The slot is then freed without waiting for the GPU.
  enum class AtHome : uint8_t { kUnchecked, kToCheck, kChecked };
  AtHome at_home = AtHome::kUnchecked;

  bool is_for_gpu() const { return target.segment->gpu() != nullptr; }
  bool awaits_gpu() const { return is_for_gpu() && at_home != AtHome::kToCheck; }
};

// Rebuilds the piece if it came as a delta, checks it against its holder's checksum (CHECKED), and
// sets `result`. For arrivals that do not await a GPU.
void CompleteOnHost(Arrival& arrival);

// Copies or rebuilds each piece on the GPU, and checks it there, where it will be installed from
// (CHECKED). All targets must be in one segment. Waits for the GPU once.
void CompleteOnGpu(gpu::Gpus& gpus, std::span<Arrival> arrivals);

}  // namespace rdmad::engine
