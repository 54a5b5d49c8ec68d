#include "daemon/pull/delta_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/units.h"
#include "daemon/engine/tuning.h"

namespace rdmad::pull {
namespace {

// In bytes a second. Two cores compare and rebuild pieces a little faster than this, so deltas
// cannot beat a faster link.
constexpr double kRebuildSpeed = 2e9;
// A delta up to this percentage is worthwhile on sockets of any speed, because sending the whole
// piece would take more CPU time than making and applying the delta.
constexpr double kPercentOnAnySocket = 8;

// With less, a measurement would be mostly round-trip time.
constexpr double kLeastMeteredBytes = 4.0 * kMiB;
// Earlier measurements decay by a factor of e for each this many bytes.
constexpr double kRememberedBytes = 256.0 * kMiB;

}  // namespace

uint32_t DeltaPolicy::MostPercent(const std::string& transport, bool is_rdma,
                                  double rated_speed) const {
  if (mode_ != DeltaMode::kAuto) return mode_ == DeltaMode::kAlways ? engine::kMostDeltaPercent : 0;
  double speed = kRebuildSpeed;
  const auto found = meters_.find(transport);
  if (const Sample all = found == meters_.end() ? Sample() : found->second.Blend();
      all.bytes >= kLeastMeteredBytes) {
    // A fast NIC that seems slow is waiting for a busy sender, which deltas would keep busier.
    speed = std::max(all.bytes / all.busy_seconds, rated_speed);
  }
  if (rate_limit_ > 0) speed = std::min(speed, rate_limit_);
  // The time saved on the wire must pay for the work.
  const double least_percent = is_rdma ? 0 : kPercentOnAnySocket;
  return static_cast<uint32_t>(std::clamp<double>(100 * (1 - (speed / kRebuildSpeed)),
                                                  least_percent, engine::kMostDeltaPercent));
}

void DeltaPolicy::OnWhole(const std::string& transport, uint64_t size_bytes, absl::Time asked,
                          absl::Time now) {
  Meter& meter = meters_[transport];
  const absl::Time busy_since = std::max(asked, std::exchange(meter.last_whole, now));
  if (meter.last_shortened >= asked) return;
  if (asked >= meter.latest_since) {
    meter.earlier = meter.Blend();
    meter.latest = {};
    meter.latest_since = now;
  }
  meter.latest.bytes += static_cast<double>(size_bytes);
  meter.latest.busy_seconds += absl::ToDoubleSeconds(now - busy_since);
}

DeltaPolicy::Sample DeltaPolicy::Meter::Blend() const {
  const double kept = std::exp(-latest.bytes / kRememberedBytes);
  return {(earlier.bytes * kept) + latest.bytes,
          (earlier.busy_seconds * kept) + latest.busy_seconds};
}

}  // namespace rdmad::pull
