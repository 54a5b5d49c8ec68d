#pragma once

#include <memory>

#include "daemon/actor/actor.h"
#include "transports/segment.h"

namespace rdmad::memory {

// Registers a segment ahead of its first transfer, with the NICs that have registered `precedent`,
// an earlier segment of the same training loop. Destroying this stops the work.
class EarlyRegistration final : public Activity {
 public:
  EarlyRegistration(std::shared_ptr<Mailbox> owner, const SegmentRef& segment,
                    const Segment& precedent);

 private:
  void StartNext();

  const Work kind_;
  Segment::Jobs jobs_;  // Taken from the back.
};

}  // namespace rdmad::memory
