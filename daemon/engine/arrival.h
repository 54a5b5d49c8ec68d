#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "daemon/engine/offer.h"
#include "daemon/gpu/gpus.h"
#include "daemon/memory/buffer.h"

// What a reader does with a piece between its read and its use. It blocks.
namespace rdmad::engine {

struct Arrival {
  Offer offer;
  size_t rail = 0;
  Slice target;
  Slice via;                 // Where the transport puts what it reads: the target, or its home.
  Slice slot;                // If the NIC has no room for that, the read goes here first.
  memory::BufferRange base;  // For a delta. It is held from before the read.
  absl::Status result;       // DATA_LOSS if it is not what its holder hashed.

  // A piece that lands on its way to a GPU is checked at home first if it is in one of its source's
  // slots, so that the slot need not wait for the GPU.
  enum class AtHome : uint8_t { kUnchecked, kToCheck, kChecked };
  AtHome at_home = AtHome::kUnchecked;

  bool is_for_gpu() const { return target.segment->gpu() != nullptr; }
  bool awaits_gpu() const { return is_for_gpu() && at_home != AtHome::kToCheck; }
};

// These make each target what was offered, and compare it, where it will be installed from, with
// its holder's checksum (CHECKED).
// The first is for those that do not await a GPU.
void CompleteOnHost(Arrival& arrival);

// The targets must be of one segment. It waits for their GPU once.
void CompleteOnGpu(gpu::Gpus& gpus, std::span<Arrival> arrivals);

}  // namespace rdmad::engine
