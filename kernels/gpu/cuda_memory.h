#pragma once

// Shared GPU memory is made with CUDA's virtual memory calls. Unlike a legacy IPC handle, that can
// be registered with a NIC by its owner, and passed over a socket with no special rights.

#include <memory>

#include "kernels/gpu/cuda_library.h"
#include "kernels/gpu/driver.h"

namespace rdmad::cuda {

absl::StatusOr<std::unique_ptr<GpuMemory>> AllocateShared(std::shared_ptr<const Primary> primary,
                                                          uint64_t size_bytes);

absl::StatusOr<std::unique_ptr<GpuMemory>> ImportShared(std::shared_ptr<const Primary> primary,
                                                        int fd, uint64_t size_bytes, Access access);

}  // namespace rdmad::cuda
