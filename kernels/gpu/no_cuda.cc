// Takes the place of the cuda_* files where there is no nvcc.

#include "common/status.h"
#include "kernels/gpu/driver.h"

namespace rdmad {

absl::StatusOr<std::shared_ptr<GpuDriver>> GpuDriver::Load() {
  return FailedPrecondition("this rdmad was built without CUDA; build it again with nvcc on PATH");
}

}  // namespace rdmad
