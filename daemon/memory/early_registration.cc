#include "daemon/memory/early_registration.h"

#include <algorithm>
#include <utility>

#include "daemon/gpu/movement.h"

namespace rdmad::memory {
namespace {

// Kept low, since no transfer is waiting yet, and the user's job needs the cores too.
constexpr int kJobsAtOnce = 4;

}  // namespace

EarlyRegistration::EarlyRegistration(std::shared_ptr<Mailbox> owner, const SegmentRef& segment,
                                     const Segment& precedent)
    : Activity(std::move(owner)),
      kind_(gpu::WorkOn(*segment, Work::kBlocking)),
      jobs_(precedent.ListRegistrationsFor(segment)) {
  std::ranges::reverse(jobs_);
  for (int i = 0; i < kJobsAtOnce; ++i) StartNext();
}

void EarlyRegistration::StartNext() {
  if (jobs_.empty()) return;
  auto run = [job = std::move(jobs_.back())] {
    job();
    return absl::OkStatus();
  };
  jobs_.pop_back();
  Offload(kind_, std::move(run), Then<void>([this](const absl::Status&) { StartNext(); }));
}

}  // namespace rdmad::memory
