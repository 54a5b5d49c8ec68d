#include "daemon/pull/delta_policy.h"

#include <algorithm>
#include <utility>

#include "common/units.h"
#include "daemon/engine/batches.h"

namespace rdmad::pull {
namespace {

// Two cores compare and rebuild pieces a little faster than this. A faster link cannot be beaten.
constexpr double kRebuildSpeed = 2e9;
// With less, the time is mostly round trips.
constexpr double kLeastMeteredBytes = 4.0 * kMiB;
constexpr double kRememberedBytes = 256.0 * kMiB;

}  // namespace

uint32_t DeltaPolicy::MostPercent(const std::string& transport, double rated_speed) const {
  if (mode_ != DeltaMode::kAuto) return mode_ == DeltaMode::kAlways ? engine::kMostDeltaPercent : 0;
  double speed = kRebuildSpeed;
  if (const auto found = meters_.find(transport);
      found != meters_.end() && found->second.bytes >= kLeastMeteredBytes) {
    // A fast NIC that seems slow is waiting for a busy sender, which deltas would keep busier.
    speed = std::max(found->second.bytes / found->second.busy_seconds, rated_speed);
  }
  if (rate_limit_ > 0) speed = std::min(speed, rate_limit_);
  // The time saved on the wire must pay for the work.
  return static_cast<uint32_t>(
      std::clamp<double>(100 * (1 - (speed / kRebuildSpeed)), 0, engine::kMostDeltaPercent));
}

void DeltaPolicy::OnWholePiece(const std::string& transport, uint64_t size_bytes, absl::Time asked,
                               absl::Time now) {
  Meter& meter = meters_[transport];
  const absl::Time busy_since = std::max(asked, std::exchange(meter.last_whole, now));
  if (meter.last_shortened >= asked) return;
  const auto bytes = static_cast<double>(size_bytes);
  const double kept = 1 - (bytes / kRememberedBytes);
  meter.bytes = (meter.bytes * kept) + bytes;
  meter.busy_seconds = (meter.busy_seconds * kept) + absl::ToDoubleSeconds(now - busy_since);
}

}  // namespace rdmad::pull
