#pragma once

// How much of a GPU the daemon uses, as fractions of its total memory. The sizes in the comments
// are for a GPU of 80 GiB.

#include <cstdint>
#include <optional>

#include "common/units.h"
#include "transports/segment.h"

namespace rdmad::gpu {

// The budget for weights, where `setting` is --gpu-memory. The default, 8 GiB, is what vLLM leaves
// free. More could take memory that a trainer needs only at the peak of its first step.
inline uint64_t GpuBudget(std::optional<uint64_t> setting, uint64_t total_bytes) {
  return setting.value_or(total_bytes / 10);
}

// Weights never take the last 2.5 GiB that are free, since an engine's needs vary.
inline uint64_t Headroom(uint64_t total_bytes) { return total_bytes / 32; }

// With less than 1.2 GiB free, the daemon gives back what it can.
inline uint64_t LowWaterBytes(uint64_t total_bytes) { return Headroom(total_bytes) / 2; }

// What a context is expected to take: 0.6 GiB.
inline uint64_t ContextBytes(uint64_t total_bytes) { return total_bytes / 128; }

// The space in which pieces are packed for a NIC: 320 MiB. Half is filled at a time, with one wait
// for the GPU.
inline uint64_t PackSpaceBytes(uint64_t total_bytes) {
  return RoundUp(total_bytes / 256, 2 * kGpuPageBytes);
}

}  // namespace rdmad::gpu
