#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/engine/slot_pool.h"
#include "daemon/engine/striper.h"
#include "transports/transport.h"

namespace rdmad::engine {

// One node's ends of a stream's rails. Several may be the same port.
using Ports = std::vector<std::shared_ptr<Port>>;

// What keeps one rail from being used. If the problem is kGpuFailed, no other rail would do better.
struct Obstacle {
  size_t rail = 0;
  absl::Status error;
};

// A stream registers a host segment in *windows*, so that reading can begin once the first window
// is registered. Each window overlaps the next by kMaxPieceBytes, so a piece lies wholly within the
// window in which it starts.
class Windows {
 public:
  explicit Windows(const Ports& ports);

  size_t IndexOf(uint64_t offset_bytes) const { return offset_bytes / step_bytes_; }
  Slice SliceOf(const SegmentRef& segment, size_t index) const;

 private:
  uint64_t step_bytes_ = UINT64_MAX;
};

// Registers windows with one stream's ports, in the order of the requests, several at a time.
class Registrar final : public Activity {
 public:
  struct Registered {
    RailSet rails = 0;  // The rails that registered the window. The others must use slots.
    std::vector<Hold> holds;
    std::optional<Obstacle> obstacle;  // Set if a port could not register the slots either.
  };

  Registrar(std::shared_ptr<Mailbox> owner, Ports ports, std::shared_ptr<SlotPool> slots);

  // Returns the window's registration if all of `rails` already have it, as they do after the first
  // steps of a loop.
  std::optional<Registered> Find(const Slice& window, RailSet rails) const;

  void Register(const Slice& window, RailSet rails, Reply<Registered> reply);

 private:
  struct Request {
    Slice window;
    Registered result;
    size_t unanswered = 0;
    Reply<Registered> reply;
  };

  struct Job {
    std::shared_ptr<Request> request;
    RailSet rails = 0;  // Of one port.
  };

  struct Verdict {
    absl::StatusOr<Hold> hold;
  };

  std::vector<RailSet> SplitByPort(RailSet rails) const;
  void StartJobs();
  void OnJobDone(const Job& job, const absl::StatusOr<Verdict>& verdict);

  const Ports ports_;
  const std::shared_ptr<SlotPool> slots_;
  bool shortage_is_news_;
  std::deque<Job> waiting_;
  size_t running_ = 0;
};

}  // namespace rdmad::engine
