#pragma once

#include <cstdint>
#include <optional>

#include "absl/time/time.h"

namespace rdmad::pull {

// Decides whether a relay is too slow to wait for. Its speed alone cannot tell, since the limit may
// be the holder's or the reader's own. So now and then the reader takes a little from the holder
// instead, and leaves the relay only if that stays several times faster.
//
// It is given the time, and how many bytes the reader has had so far from any source.
class SlowRelayDetector {
 public:
  SlowRelayDetector(absl::Time now, uint64_t bytes);

  // When to call StartTrial or Excuse, or during a trial, EndTrial.
  absl::Time due() const { return due_; }
  bool in_trial() const { return relay_speed_.has_value(); }
  bool IsStalled(uint64_t bytes) const { return bytes == since_bytes_; }

  // Whether the holder could win a trial, for a reader that takes at most `top_speed` bytes a
  // second. Zero is no limit.
  bool CouldBeBeaten(absl::Time now, uint64_t bytes, double top_speed) const;

  // Puts the trial off, for a relay that is itself held up by another. Returns false, and does
  // not, if that has gone on for too long.
  bool Excuse(absl::Time now, uint64_t bytes);

  void StartTrial(absl::Time now, uint64_t bytes);

  // How much to take from the holder next.
  uint64_t sample_bytes() const { return sample_bytes_; }

  // Returns whether to leave the relay. If not, the trial either goes on or has ended.
  bool OnSample(absl::Time now, uint64_t bytes);

  // The relay is kept, and is left alone for longer.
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
