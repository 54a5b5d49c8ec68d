#pragma once

#include <cstdint>

// What all of a modelled host's processes have taken of each GPU's memory. A claim is a lock on a
// range of one file, so it ends with its last holder, even if that is killed.
namespace rdmad::doubles {

// Returns a descriptor that keeps the claim. Claims with the same `key` count once.
int ClaimGpuMemory(int gpu, uint64_t key, uint64_t size_bytes);

uint64_t FreeGpuBytes(int gpu);

}  // namespace rdmad::doubles
