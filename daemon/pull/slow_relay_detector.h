#pragma once

#include <cstdint>
#include <optional>

#include "absl/time/time.h"

namespace rdmad::pull {

// Decides whether a relay is too slow to wait for. The relay's speed alone cannot tell, since the
// bottleneck may be the holder or the reader itself. So now and then the reader runs a *trial*: it
// reads samples from the holder instead, and leaves the relay only if the holder stays several
// times faster.
//
// In each method, `bytes` is how much the reader has received so far from any source.
class SlowRelayDetector {
 public:
  SlowRelayDetector(absl::Time now, uint64_t bytes);

  // When to call StartTrial or Excuse, or during a trial, EndTrial.
  absl::Time due() const { return due_; }
  bool in_trial() const { return relay_speed_.has_value(); }
  bool IsStalled(uint64_t bytes) const { return bytes == since_bytes_; }

  // Whether the holder could win a trial, given that the reader takes at most `top_speed` bytes a
  // second. Zero is no limit.
  bool CouldBeBeaten(absl::Time now, uint64_t bytes, double top_speed) const;

  // Postpones the trial, for a relay that is itself waiting for another relay. Returns false
  // instead after too many postponements.
  bool Excuse(absl::Time now, uint64_t bytes);

  void StartTrial(absl::Time now, uint64_t bytes);

  // How much to take from the holder next.
  uint64_t sample_bytes() const { return sample_bytes_; }

  // Returns whether to leave the relay. If not, the trial either goes on or has ended.
  bool OnSample(absl::Time now, uint64_t bytes);

  // Keeps the relay, and doubles the time until the next trial.
  void EndTrial(absl::Time now, uint64_t bytes);

 private:
  void Mark(absl::Time now, uint64_t bytes, absl::Duration wait);
  double SpeedSinceMark(absl::Time now, uint64_t bytes) const;

  absl::Duration interval_;
  absl::Time since_;
  uint64_t since_bytes_ = 0;
  absl::Time due_;
  int excuses_ = 0;
  std::optional<double> relay_speed_;
  uint64_t sample_bytes_ = 0;
};

}  // namespace rdmad::pull
