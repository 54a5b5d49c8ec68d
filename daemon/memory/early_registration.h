#pragma once

#include <memory>

#include "daemon/actor/actor.h"
#include "transports/segment.h"

namespace rdmad::memory {

// Registers a segment with the NICs that have another of the same loop, before a transfer needs it.
// Destroying this stops the work.
class EarlyRegistration final : public Activity {
 public:
  EarlyRegistration(std::shared_ptr<Mailbox> owner, const SegmentRef& segment,
                    const Segment& precedent);

 private:
  void StartNext();

  const Work kind_;
  Segment::Jobs jobs_;  // The last is next.
};

}  // namespace rdmad::memory
