#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/time/time.h"

namespace rdmad::engine {

// Spreads one transfer's batches over its rails by their measured speed, so that all finish
// together. A rail is given work only as it finishes some, which corrects any wrong guess.
class Striper {
 public:
  struct Rail {
    double bytes_per_second = 0;  // From earlier transfers. Zero if unknown.
    bool is_far = false;          // On another NUMA node than the memory.
  };

  explicit Striper(const std::vector<Rail>& rails);

  // The rail for the next batch, or nothing if it had better wait. `queued_bytes` is all that has
  // not been given out, that batch included.
  std::optional<size_t> Choose(uint64_t batch_bytes, uint64_t queued_bytes) const;

  void OnStarted(size_t rail, uint64_t bytes, absl::Time now);
  void OnFinished(size_t rail, uint64_t bytes, bool arrived, absl::Time now);
  void Drop(size_t rail) { rails_[rail].dropped = true; }

  size_t CountLive() const;

  // Zero if too little has moved to tell.
  double MeasuredSpeed(size_t rail) const;

 private:
  struct State : Rail {
    bool dropped = false;
    size_t batches = 0;
    uint64_t in_flight_bytes = 0;
    uint64_t arrived_bytes = 0;
    absl::Duration busy;
    absl::Time busy_since;
  };

  std::vector<double> EstimateSpeeds() const;

  std::vector<State> rails_;
};

}  // namespace rdmad::engine
