#include "daemon/plan/workspace.h"

#include "common/mutex.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad::plan {

struct Workspace::State {
  explicit State(uint64_t size) : size_bytes(size), free_bytes(size) {}

  const uint64_t size_bytes;
  Mutex mutex;
  CondVar freed;
  uint64_t free_bytes ABSL_GUARDED_BY(mutex);
};

Workspace::Workspace(uint64_t size_bytes) : state_(std::make_shared<State>(size_bytes)) {}

uint64_t Workspace::size_bytes() const { return state_->size_bytes; }

absl::Status Workspace::CheckFits(uint64_t bytes, absl::string_view job) const {
  if (bytes <= size_bytes()) return absl::OkStatus();
  return ResourceExhausted(
      "%s needs %s of the daemon's workspace, which is %s; use fewer shards, or raise the "
      "daemon's memory limit, or lower its --host-memory",
      job, FormatBytes(bytes), FormatBytes(size_bytes()));
}

absl::StatusOr<Workspace::Reservation> Workspace::Reserve(uint64_t bytes,
                                                          absl::string_view job) const {
  RDMAD_RETURN_IF_ERROR(CheckFits(bytes, job));
  {
    const MutexLock lock(state_->mutex);
    state_->freed.Wait(state_->mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(state_->mutex) {
      return state_->free_bytes >= bytes;
    });
    state_->free_bytes -= bytes;
  }
  return Reservation(state_.get(), [state = state_, bytes](const void*) {
    const MutexLock lock(state->mutex);
    state->free_bytes += bytes;
    state->freed.NotifyAll();
  });
}

}  // namespace rdmad::plan
