#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/time/time.h"

namespace rdmad::engine {

// A bit for each of a stream's rails.
using RailSet = uint64_t;

inline constexpr RailSet kAllRails = UINT64_MAX;
constexpr RailSet Only(size_t rail) { return RailSet{1} << rail; }

// Spreads one stream's reads over its rails by their measured speed, so that all finish together. A
// rail gets new reads only as it finishes old ones, which corrects a wrong guess of its speed. Each
// rail keeps twice its bandwidth-delay product in flight, so that long links fill too.
class Striper {
 public:
  struct Rail {
    double bytes_per_second = 0;             // From earlier transfers. Zero if unknown.
    bool is_far = false;                     // On another NUMA node than the memory.
    std::optional<size_t> shares_port_with;  // The first rail that uses the same local port.
  };

  // A read that is under way.
  struct Flight {
    size_t rail = 0;
    uint64_t bytes = 0;
    absl::Time started;
    uint64_t arrived_before = 0;  // The rail's arrived_bytes when this read started.
  };

  explicit Striper(const std::vector<Rail>& rails);

  // Returns which of `allowed` should take the next read, or nothing if the read should wait.
  // `queued_bytes` is everything not yet started, including this read. No read starts while
  // `share_bytes` are in flight, except on a rail whose round trip is too long for that amount to
  // fill it.
  std::optional<size_t> Choose(RailSet allowed, uint64_t bytes, uint64_t queued_bytes,
                               uint64_t share_bytes = UINT64_MAX) const;

  Flight Start(size_t rail, uint64_t bytes, absl::Time now);
  void Finish(const Flight& flight, bool arrived, absl::Time now);

  RailSet busy() const;

  // Zero if too little has moved to tell.
  double MeasuredSpeed(size_t rail) const;

 private:
  struct State : Rail {
    size_t reads = 0;
    uint64_t in_flight_bytes = 0;
    uint64_t given_bytes = 0;
    uint64_t window_bytes = 0;
    absl::Duration shortest_read = absl::InfiniteDuration();
    uint64_t arrived_bytes = 0;
    absl::Duration busy;
    absl::Time busy_since;

    // Totals over all rails that share a local port, kept in the first such rail.
    uint64_t port_rails = 0;
    uint64_t port_bytes = 0;

    bool is_long() const;
  };

  double KnownSpeed(size_t rail) const;

  const uint64_t least_window_bytes_;
  std::vector<State> rails_;
  uint64_t in_flight_bytes_ = 0;
};

}  // namespace rdmad::engine
