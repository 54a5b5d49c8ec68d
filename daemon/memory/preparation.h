#pragma once

#include <cstdint>
#include <optional>

#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/memory/early_registration.h"
#include "transports/segment.h"

namespace rdmad::memory {

// Fills a spare host segment with pages before a loop's next step needs it, since touching a page
// for the first time takes several times as long as copying it. Destroying this stops the work, and
// the segment may be lent at any moment.
class Preparation final : public Activity {
 public:
  struct Spec {
    SegmentRef segment;
    SegmentRef predecessor;           // One of the same loop's. The pages go to its NUMA node.
    std::optional<SessionId> writer;  // The loop's client, which may map this early.
    Task again;                       // Asks for another in its place.
  };

  // `on_unused` is called if this lives so long that the next step is not coming. It may destroy
  // this.
  Preparation(const std::shared_ptr<Mailbox>& mailbox, Spec spec, Task on_unused);

  // For when the segment is lent, which may be to another loop.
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
