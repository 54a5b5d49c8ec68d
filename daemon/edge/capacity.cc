#include "daemon/edge/capacity.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/descriptors.h"
#include "common/status.h"
#include "daemon/api/node.h"
#include "daemon/base/limits.h"
#include "daemon/base/log.h"

namespace rdmad::edge {
namespace {

// A client has two sockets, and all clients together may use half of the descriptors.
constexpr size_t kLimitForEachClient = 4;
// Spare segments may use 1/16 of the descriptors.
constexpr size_t kLimitForEachSpare = 16;

// A shortage that comes back sooner than this is logged as the same shortage.
constexpr absl::Duration kCalmBeforeAllClear = absl::Seconds(3);

size_t MaxClients() { return std::min(kMaxSessions, DescriptorLimit() / kLimitForEachClient); }

}  // namespace

Capacity::Capacity(const api::NodeHandle& node) : node_(node) {
  if (MaxClients() == kMaxSessions) return;
  LogInfo("the limit of %d file descriptors allows %d clients; %d need a limit (ulimit -Hn) of %d",
          DescriptorLimit(), MaxClients(), kMaxSessions, kMaxSessions * kLimitForEachClient);
}

absl::StatusOr<Capacity::Seat> Capacity::TakeSeat() {
  absl::Status room = CheckSeats();
  if (room.ok()) room = CheckDescriptorsFor(DescriptorUse::kClient);
  if (room.ok()) return seats_;
  Review();  // So that whoever hears of the refusal finds the node not ready.
  return room;
}

Poller::Next Capacity::Step() {
  Review();
  return Poller::Next::kTick;
}

absl::Status Capacity::CheckSeats() const {
  const size_t most = MaxClients();
  if (std::cmp_less(seats_.use_count() - 1, most)) return absl::OkStatus();
  if (most == kMaxSessions) {
    return ResourceExhausted(
        "the limit of %d clients of a daemon is reached; close some, or let threads share one",
        most);
  }
  return ResourceExhausted(
      "the daemon may have %d file descriptors, which allow %d clients, and that many are "
      "connected; close some, or raise its limit (ulimit -Hn, or LimitNOFILE under systemd) to %d",
      DescriptorLimit(), most, kMaxSessions * kLimitForEachClient);
}

void Capacity::Review() {
  absl::Status room = CheckSeats();
  // The use that is refused first.
  if (room.ok()) room = CheckDescriptorsFor(DescriptorUse::kSegment);
  if (shortage_ != room.message()) {
    shortage_ = std::string(room.message());
    node_.node.Send(&api::Node::SetShortage, shortage_);
  }
  const absl::Time now = MonotonicNow();
  if (!room.ok()) {
    if (!std::exchange(last_short_, now)) LogWarning("not ready: %s", shortage_);
  } else if (last_short_ && now - *last_short_ >= kCalmBeforeAllClear) {
    last_short_.reset();
    LogInfo("there is room again for clients and file descriptors");
  }
}

size_t MaxSpareSegments() { return DescriptorLimit() / kLimitForEachSpare; }

}  // namespace rdmad::edge
