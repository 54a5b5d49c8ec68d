#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/time/time.h"

namespace rdmad::pull {

// When a node asks for deltas in place of whole pieces.
enum class DeltaMode : uint8_t { kAuto, kAlways, kNever };

// Decides, for a reader's node, how small a delta must be to arrive sooner than its whole piece.
// The sender then measures each piece's density against that, and stops early if it is too high.
//
// It measures the node as a whole, since each of many fetches sees only its share of a link.
class DeltaPolicy {
 public:
  // `rate_limit` is in bytes a second, or zero for none.
  DeltaPolicy(DeltaMode mode, double rate_limit) : mode_(mode), rate_limit_(rate_limit) {}

  // Of the piece's size. Zero asks for no delta. `rated_speed` is what the route's NICs claim, in
  // bytes a second, or zero.
  uint32_t MostPercent(const std::string& transport, bool is_rdma, double rated_speed) const;

  // For each attempt, at its end. Only whole pieces that had the link to themselves tell its speed.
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
    Sample Blend() const;  // The more that the latest has, the less the earlier counts.

    Sample earlier;
    Sample latest;  // Of attempts that overlap, and so share their time.
    absl::Time latest_since = absl::InfinitePast();  // When the first of those ended.
    absl::Time last_whole = absl::InfinitePast();
    absl::Time last_shortened = absl::InfinitePast();
  };

  const DeltaMode mode_;
  const double rate_limit_;
  std::map<std::string, Meter> meters_;  // By transport.
};

}  // namespace rdmad::pull
