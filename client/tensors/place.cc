#include "client/tensors/place.h"

#include <atomic>
#include <map>
#include <utility>

#include "client/process/fork_safety.h"
#include "common/mutex.h"
#include "common/status.h"

namespace rdmad::tensors {
namespace {

// CUDA does not survive a fork, so fail if an ancestor process has already claimed it.
absl::Status ClaimCuda() {
  static constinit std::atomic<uint64_t> owner = 0;
  uint64_t earlier = 0;
  if (owner.compare_exchange_strong(earlier, process::ProcessId()) ||
      earlier == process::ProcessId()) {
    return absl::OkStatus();
  }
  return FailedPrecondition("this process was forked from one that had used a GPU. %s",
                            kCudaForkAdvice);
}

}  // namespace

absl::StatusOr<Gpu*> OpenGpu(int ordinal) {
  struct Opened {
    Mutex mutex;
    std::shared_ptr<GpuDriver> driver ABSL_GUARDED_BY(mutex);
    std::map<int, std::shared_ptr<Gpu>> gpus ABSL_GUARDED_BY(mutex);
  };
  RDMAD_RETURN_IF_ERROR(ClaimCuda());  // First, so that a child touches none of its parent's locks.
  static auto* const opened = new Opened();  // Never destroyed: at exit, CUDA may already be gone.

  const MutexLock lock(opened->mutex);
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

}  // namespace rdmad::tensors
