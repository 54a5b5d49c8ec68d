#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <set>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/memory/arena.h"
#include "daemon/memory/buffer.h"
#include "daemon/memory/dependencies.h"

namespace rdmad::memory {

// The daemon's memory on one GPU, used as a cache of host memory. This class allocates buffers'
// extents, and writes them back while nothing reads them. It drops extents to make room for a new
// one, when another process leaves the GPU short, and when the GPU's last client has gone. An
// extent is always written back first, so no version is lost.
class GpuCache final : public Activity {
 public:
  struct Request {
    uint64_t size_bytes = 0;
    uint64_t affinity = 0;
    absl::Time deadline;
    std::optional<SessionId> client;
    std::optional<uint64_t> free_bytes;  // The GPU's free memory, as `client` has just measured it.
    bool waits_for_readers = true;       // Wait briefly if readers hold the room that is needed.
  };

  // `new_id` returns an ID for each new segment.
  GpuCache(const Dependencies& deps, std::string uuid, std::function<uint64_t()> new_id);

  // Answers with a segment, which counts as lent, and may be smaller than requested. An error
  // carries the finding that says why there is none.
  void Obtain(const Request& request, Reply<SegmentRef> reply);

  // Takes back a lent segment. If it is not `reusable`, returns it for the caller to discard.
  [[nodiscard]] Arena::Segments TakeBack(SegmentRef segment, uint64_t affinity, bool reusable);

  // Makes a buffer's extent eligible for write-back and eviction. Call it once nothing more will be
  // written to the buffer.
  void Add(const BufferRef& buffer);

  void OnSessionClosed(SessionId session);

  // An error that explains why `size_bytes` do not all fit.
  absl::Status Shortage(uint64_t size_bytes) const;

  // Whether the daemon sees no such GPU, and nothing waits for it.
  bool is_void() const { return !arena_ && waiters_.empty(); }

  bool HasSpare(uint64_t id) const { return arena_ && arena_->HasSpare(id); }
  [[nodiscard]] Arena::Segments DropSpares();
  void Report(metrics::StatusReport& report) const;

 private:
  struct Waiter {
    Request request;
    Reply<SegmentRef> reply;
    absl::Time since;
    Timer patience;
  };
  struct Cached {
    std::weak_ptr<Buffer> buffer;
    absl::Time write_back_from;
    bool has_failed = false;  // The last write-back failed. Do not evict before `write_back_from`.
  };
  struct Survey;
  struct Change {
    SegmentRef made;
    uint64_t free_bytes = 0;  // After the change.
  };

  void Serve();
  void Find();
  bool Try(Waiter& waiter);
  Survey TakeSurvey(uint64_t wanted_bytes);
  void Resize(Arena::Segments dropped, uint64_t create_bytes);
  void Evict(const BufferRef& buffer);
  void Refuse(const absl::Status& error);
  absl::Status Explain(const absl::Status& error) const;

  void WatchLater();
  void Watch();
  void WriteBack();
  void OnWrittenBack(const std::weak_ptr<Buffer>& buffer, const absl::Status& result);

  uint64_t held_bytes() const { return arena_->lent_bytes() + arena_->spare_bytes(); }
  uint64_t FreshBytes() const;
  bool MustShrink() const;

  const Dependencies& deps_;
  const std::string uuid_;
  const std::function<uint64_t()> new_id_;
  std::optional<Arena> arena_;  // Once the GPU has been found.
  uint64_t total_bytes_ = 0;
  std::optional<uint64_t> free_bytes_;  // The latest measurement.
  uint64_t context_bytes_ = 0;
  absl::Status health_;  // After an error, nothing is lent until the driver answers again.
  std::set<SessionId> clients_;
  std::list<Waiter> waiters_;
  std::list<Cached> cached_;  // Oldest first.

  // Set while a worker changes the GPU's memory. Only one change runs at a time, though a
  // write-back may run beside it.
  std::optional<absl::Time> changing_since_;
  bool writing_back_ = false;
  Timer retry_;
  std::optional<Timer> watch_;
};

}  // namespace rdmad::memory
