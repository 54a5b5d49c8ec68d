#include "daemon/actor/admission.h"

#include <map>

#include "common/mutex.h"
#include "common/status.h"

namespace rdmad::inline actor {

struct Admission::State {
  Mutex mutex;
  std::map<uint64_t, size_t> places_by_caller ABSL_GUARDED_BY(mutex);  // Has no zero entries.
  size_t places ABSL_GUARDED_BY(mutex) = 0;
};

Admission::Admission() : state_(std::make_shared<State>()) {}

absl::StatusOr<Admission::Ticket> Admission::Admit(uint64_t caller, size_t request_bytes) {
  const size_t wanted = 1 + (request_bytes / kBytesPerPlace);
  {
    const MutexLock lock(state_->mutex);
    const auto known = state_->places_by_caller.find(caller);
    const size_t own = wanted + (known == state_->places_by_caller.end() ? 0 : known->second);
    if (own > kPlacesOfCaller) {
      return ResourceExhausted(
          "this caller has reached the limit of %d calls in flight; retry when some have ended",
          kPlacesOfCaller);
    }
    if (state_->places + wanted > (own <= kPlacesOfModestCaller ? 2 : 1) * kSharedPlaces) {
      return ResourceExhausted(
          "the daemon has reached its limit of %d calls in flight; retry with back-off",
          kSharedPlaces);
    }
    state_->places_by_caller[caller] = own;
    state_->places += wanted;
  }
  return Ticket(state_.get(), [state = state_, caller, wanted](const void*) {
    const MutexLock lock(state->mutex);
    state->places -= wanted;
    size_t& own = state->places_by_caller.at(caller);
    own -= wanted;
    if (own == 0) state->places_by_caller.erase(caller);
  });
}

}  // namespace rdmad::inline actor
