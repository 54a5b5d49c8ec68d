#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "absl/strings/str_cat.h"

namespace rdmad::test {

// What a storm's faults did, so that one which has stopped biting is noticed.
struct StormCounts {
  uint64_t installs = 0;
  uint64_t failed_pulls = 0;
  uint64_t relayed_installs = 0;
  uint64_t delta_installs = 0;
  uint64_t gpu_installs = 0;      // From the reader's GPU, in part at least.
  uint64_t spilled_installs = 0;  // To a GPU, and in part at least from the host.
  uint64_t orphan_installs = 0;   // After the trainer's node had gone.
  uint64_t restarts = 0;          // Of whole jobs, or of their trainers.
  uint64_t rivals = 0;            // Jobs that pushed a model while another's loop was alive.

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

// Runs jobs one after another, with no labels, on daemons that stay up. They end well, are killed
// or leave a rank behind, and have rivals. Every install must be of its own job's weights.
StormResult RunJobs(uint64_t seed);

// Throws a breach of that promise.
template <typename... Parts>
void Require(bool holds, const char* promise, const Parts&... what) {
  if (!holds) throw std::runtime_error(absl::StrCat(promise, ": ", what...));
}

}  // namespace rdmad::test
