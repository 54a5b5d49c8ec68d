#pragma once

#include <cstdint>
#include <optional>

#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/memory/early_registration.h"
#include "transports/segment.h"

namespace rdmad::memory {

// Faults in a spare host segment before a training loop's next step needs it, since touching a page
// for the first time takes several times as long as copying it. The segment may be lent at any
// moment. Destroying this stops the work.
class Preparation final : public Activity {
 public:
  struct Spec {
    SegmentRef segment;
    SegmentRef predecessor;           // An earlier segment of the loop. Its NUMA node is used.
    std::optional<SessionId> writer;  // The loop's client, which may map this early.
    Task again;  // Asks for another segment to be prepared in place of this one.
  };

  // `on_unused` is called if the segment stays unused for so long that no next step is coming. It
  // may destroy this object.
  Preparation(const std::shared_ptr<Mailbox>& mailbox, Spec spec, Task on_unused);

  // Call this when the segment is lent, since the borrower may be a different loop.
  void Replace() { std::move(again_)(); }

  bool ready() const { return ready_; }
  const Segment& segment() const { return *segment_; }
  uint64_t predecessor() const { return predecessor_; }
  const std::optional<SessionId>& writer() const { return writer_; }

 private:
  const SegmentRef segment_;
  const uint64_t predecessor_;
  const std::optional<SessionId> writer_;
  Task again_;
  const Timer expiry_;
  bool ready_ = false;
  std::optional<EarlyRegistration> registration_;
};

}  // namespace rdmad::memory
