#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/time/time.h"

namespace rdmad::pull {

// When a node asks for deltas in place of whole pieces.
enum class DeltaMode : uint8_t { kAuto, kAlways, kNever };

// Decides, for a reader's node, how small a delta must be to arrive sooner than its whole piece.
// The source stops encoding a delta as soon as it exceeds that size.
//
// The link's speed is measured for the node as a whole, since each of many fetches sees only its
// share of the link.
class DeltaPolicy {
 public:
  // `rate_limit` is in bytes a second, or zero for none.
  DeltaPolicy(DeltaMode mode, double rate_limit) : mode_(mode), rate_limit_(rate_limit) {}

  // The largest delta worth asking for, as a percentage of its piece. Zero means no deltas.
  // `rated_speed` is the nominal speed of the route's NICs, in bytes a second, or zero.
  uint32_t MostPercent(const std::string& transport, bool is_rdma, double rated_speed) const;

  // Call OnWhole or OnShortened at the end of each attempt. Only attempts that carried whole
  // pieces, with no deltas in flight beside them, measure the link's speed.
  void OnWhole(const std::string& transport, uint64_t size_bytes, absl::Time asked, absl::Time now);
  void OnShortened(const std::string& transport, absl::Time now) {
    meters_[transport].last_shortened = now;
  }

 private:
  struct Sample {
    double bytes = 0;
    double busy_seconds = 0;
  };
  struct Meter {
    Sample Blend() const;  // The larger `latest` is, the less `earlier` counts.

    Sample earlier;
    Sample latest;                                   // The sum of attempts that overlap in time.
    absl::Time latest_since = absl::InfinitePast();  // When the first of those attempts ended.
    absl::Time last_whole = absl::InfinitePast();
    absl::Time last_shortened = absl::InfinitePast();
  };

  const DeltaMode mode_;
  const double rate_limit_;
  std::map<std::string, Meter> meters_;  // By transport.
};

}  // namespace rdmad::pull
