#pragma once

#include <memory>

#include "kernels/gpu/cuda_library.h"
#include "kernels/gpu/driver.h"

namespace rdmad::cuda {

absl::StatusOr<std::shared_ptr<GpuContext>> OpenContext(std::shared_ptr<const Library> library,
                                                        const GpuInfo& gpu);

}  // namespace rdmad::cuda
