#pragma once

// Shared GPU memory, made with CUDA's virtual memory API. Unlike memory shared by a legacy IPC
// handle, it can be both registered with a NIC by its owner and passed over a socket without
// special rights.

#include <memory>

#include "kernels/gpu/cuda_library.h"
#include "kernels/gpu/driver.h"

namespace rdmad::cuda {

absl::StatusOr<std::unique_ptr<GpuMemory>> AllocateShared(std::shared_ptr<const Primary> primary,
                                                          uint64_t size_bytes);

absl::StatusOr<std::unique_ptr<GpuMemory>> ImportShared(std::shared_ptr<const Primary> primary,
                                                        int fd, uint64_t size_bytes, Access access);

}  // namespace rdmad::cuda
