#include "client/place.h"

#include <map>
#include <mutex>
#include <utility>

#include "client/fork_safety.h"
#include "common/status.h"

namespace rdmad::internal {

absl::StatusOr<Gpu*> OpenGpu(int ordinal) {
  struct Opened {
    std::mutex mutex;
    std::shared_ptr<GpuDriver> driver;
    std::map<int, std::shared_ptr<Gpu>> gpus;
  };
  static auto* const opened = new Opened();  // At exit, CUDA may already be gone.

  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  const std::scoped_lock lock(opened->mutex);
  if (const auto found = opened->gpus.find(ordinal); found != opened->gpus.end()) {
    return found->second.get();
  }
  if (opened->driver == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(opened->driver, GpuDriver::Load());
  }
  const std::vector<GpuInfo>& visible = opened->driver->gpus();
  if (ordinal < 0 || std::cmp_greater_equal(ordinal, visible.size())) {
    return InvalidArgument("there is no CUDA device %d, as this process sees %d", ordinal,
                           visible.size());
  }
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Gpu> gpu, Gpu::Open(*opened->driver, visible[ordinal]));
  return (opened->gpus[ordinal] = std::move(gpu)).get();
}

}  // namespace rdmad::internal
