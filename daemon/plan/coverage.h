#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "daemon/plan/part_layout.h"

namespace rdmad::plan {

// Tracks which elements of a part's shards no cut has covered yet. A large model has millions of
// cuts, but few distinct boxes, so shards that have been cut alike share one state.
class Coverage {
 public:
  // The effect of one cut on a shard in one state.
  struct Step {
    std::vector<Box> covered;  // The parts of the cut that no earlier cut covered.
    int64_t elements = 0;      // In `covered`.
    uint32_t next_state = 0;
  };

  // The state of each shard.
  using Checkpoint = std::vector<uint32_t>;

  explicit Coverage(const PartIndex& part);

  // The result is valid for the lifetime of this object.
  const Step& Cover(uint32_t shard, const Box& box);

  const std::vector<Box>& Uncovered(uint32_t shard) const { return states_[state_of_[shard]]; }

  Checkpoint Save() const { return state_of_; }
  void Restore(Checkpoint checkpoint) { state_of_ = std::move(checkpoint); }

  // A measure of the memory and time used so far.
  size_t boxes_made() const { return boxes_made_; }

 private:
  using Steps = absl::node_hash_map<std::pair<uint32_t, Box>, Step>;

  Step Take(uint32_t state, const Box& box);

  std::deque<std::vector<Box>> states_;  // Each state lists the uncovered boxes.
  Checkpoint state_of_;
  Steps steps_;
  const Steps::value_type* last_ = nullptr;
  size_t boxes_made_ = 0;
};

}  // namespace rdmad::plan
