#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <utility>

#include "daemon/actor/refusals.h"
#include "daemon/metrics/events.h"

namespace rdmad::metrics {

struct Histogram {
  static constexpr auto kBoundsSeconds =
      std::to_array<double>({0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300});

  void Add(double seconds) {
    ++counts.at(std::ranges::lower_bound(kBoundsSeconds, seconds) - kBoundsSeconds.begin());
    sum_seconds += seconds;
  }

  std::array<uint64_t, kBoundsSeconds.size() + 1> counts = {};  // The last bucket is +Inf.
  double sum_seconds = 0;
};

// What has happened since the daemon started. No key comes from a client or a peer (BOUNDED).
struct Tally {
  std::array<Histogram, kPhaseNames.size()> phases;
  std::array<uint64_t, kRetryNames.size()> retries = {};
  std::array<uint64_t, kEndings> endings = {};
  std::array<uint64_t, kQueueNames.size()> refusals = {};
  std::map<std::pair<std::string, std::string>, uint64_t> fallbacks;  // By path taken, and cause.
};

}  // namespace rdmad::metrics
