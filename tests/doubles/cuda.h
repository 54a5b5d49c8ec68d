#pragma once

// The objects behind the CUDA double. Work that is queued on a stream runs only when that stream is
// waited for, so a missing wait, or a wait on the wrong stream, shows as wrong bytes.

#include <cuda.h>

#include <optional>

#include "tests/doubles/gpu_space.h"
#include "tests/doubles/host.h"

namespace rdmad::doubles {

// The profile's number for a device, after CUDA_VISIBLE_DEVICES.
std::optional<int> GpuOf(CUdevice device);
std::optional<CUdevice> DeviceOf(int gpu);

// The GPU of this thread's context. Having none is a breach.
std::optional<int> CurrentGpu();

// Whether a thread that waits for that GPU sleeps.
bool WaitsBlock(int gpu);

CUresult Refuse(const std::string& breach, CUresult result = CUDA_ERROR_INVALID_VALUE);

}  // namespace rdmad::doubles
