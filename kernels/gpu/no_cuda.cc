// Replaces the cuda_* files in a build without nvcc.

#include "common/status.h"
#include "kernels/gpu/driver.h"

namespace rdmad {

absl::StatusOr<std::shared_ptr<GpuDriver>> GpuDriver::Load() {
  return FailedPrecondition("this rdmad was built without CUDA; build it again with nvcc on PATH");
}

}  // namespace rdmad
