#include "daemon/pull/slow_relay_detector.h"

#include <algorithm>

namespace rdmad::pull {
namespace {

// Trials back off between these bounds, because each costs the holder about 0.2 s of its link.
constexpr absl::Duration kFirstInterval = absl::Seconds(2);
constexpr absl::Duration kLongestInterval = absl::Seconds(8);
// How many times in a row a trial is postponed for a relay that waits for another relay.
constexpr int kMaxExcuses = 4;

// The first sample is what the relay delivers in this time, so a trial that the holder loses costs
// little.
constexpr absl::Duration kFirstSample = absl::Milliseconds(200);

// To win, the holder must be kWinningFactor times faster than the relay, for kWinningTime.
constexpr double kWinningFactor = 4;
constexpr absl::Duration kWinningTime = absl::Milliseconds(500);
// A trial that is undecided after this long ends, and the relay is kept.
constexpr absl::Duration kLongestTrial = absl::Milliseconds(1500);

}  // namespace

SlowRelayDetector::SlowRelayDetector(absl::Time now, uint64_t bytes) : interval_(kFirstInterval) {
  Mark(now, bytes, interval_);
}

bool SlowRelayDetector::CouldBeBeaten(absl::Time now, uint64_t bytes, double top_speed) const {
  return top_speed == 0 || kWinningFactor * SpeedSinceMark(now, bytes) <= top_speed;
}

bool SlowRelayDetector::Excuse(absl::Time now, uint64_t bytes) {
  if (++excuses_ > kMaxExcuses) return false;
  Mark(now, bytes, interval_);
  return true;
}

void SlowRelayDetector::StartTrial(absl::Time now, uint64_t bytes) {
  relay_speed_ = SpeedSinceMark(now, bytes);
  sample_bytes_ = static_cast<uint64_t>(*relay_speed_ * absl::ToDoubleSeconds(kFirstSample));
  excuses_ = 0;
  Mark(now, bytes, kLongestTrial);
}

bool SlowRelayDetector::OnSample(absl::Time now, uint64_t bytes) {
  if (SpeedSinceMark(now, bytes) < kWinningFactor * relay_speed_.value()) {
    EndTrial(now, bytes);
    return false;
  }
  sample_bytes_ = bytes - since_bytes_;
  return now - since_ >= kWinningTime || relay_speed_ == 0;
}

void SlowRelayDetector::EndTrial(absl::Time now, uint64_t bytes) {
  relay_speed_.reset();
  interval_ = std::min(2 * interval_, kLongestInterval);
  Mark(now, bytes, interval_);
}

void SlowRelayDetector::Mark(absl::Time now, uint64_t bytes, absl::Duration wait) {
  since_ = now;
  since_bytes_ = bytes;
  due_ = now + wait;
}

double SlowRelayDetector::SpeedSinceMark(absl::Time now, uint64_t bytes) const {
  const absl::Duration elapsed = std::max(now - since_, absl::Microseconds(1));
  return static_cast<double>(bytes - since_bytes_) / absl::ToDoubleSeconds(elapsed);
}

}  // namespace rdmad::pull
