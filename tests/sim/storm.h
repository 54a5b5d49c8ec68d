#pragma once

#include <cstdint>
#include <string>

namespace rdmad::test {

// What a storm's faults did, so that one which has stopped biting is noticed.
struct StormCounts {
  uint64_t installs = 0;
  uint64_t failed_pulls = 0;
  uint64_t relayed_installs = 0;
  uint64_t delta_installs = 0;
  uint64_t orphan_installs = 0;  // After the trainer's node had gone.

  StormCounts& operator+=(const StormCounts& other);
};

struct StormResult {
  std::string breach;  // The first, starting with the promise's ID. Empty if there was none.
  uint64_t trace = 0;
  StormCounts counts;
};

// Runs a training loop with several replicas under the faults that the seed chooses, and checks
// the promises at every step. Then heals the cluster, and requires progress and that all comes
// back.
StormResult RunStorm(uint64_t seed);

}  // namespace rdmad::test
