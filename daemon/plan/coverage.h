#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "daemon/plan/part_layout.h"

namespace rdmad::plan {

// Tracks which elements of a part's shards are in none of the cuts that it has been shown. A large
// model has millions of cuts, but of few boxes, so shards that have been cut alike share a state.
class Coverage {
 public:
  // What one cut did to a shard in one state.
  struct Step {
    std::vector<Box> covered;  // Those of its elements that were in no earlier cut.
    int64_t elements = 0;      // Of those.
    uint32_t next_state = 0;
  };

  // The state of each shard.
  using Checkpoint = std::vector<uint32_t>;

  explicit Coverage(const PartIndex& part);

  // The result lasts as long as this does.
  const Step& Cover(uint32_t shard, const Box& box);

  const std::vector<Box>& Uncovered(uint32_t shard) const { return states_[state_of_[shard]]; }

  Checkpoint Save() const { return state_of_; }
  void Restore(Checkpoint checkpoint) { state_of_ = std::move(checkpoint); }

  // A measure of the memory and the time that it has taken.
  size_t boxes_made() const { return boxes_made_; }

 private:
  using Steps = absl::node_hash_map<std::pair<uint32_t, Box>, Step>;

  Step Take(uint32_t state, const Box& box);

  std::deque<std::vector<Box>> states_;  // Each is the boxes that are uncovered.
  Checkpoint state_of_;
  Steps steps_;
  const Steps::value_type* last_ = nullptr;
  size_t boxes_made_ = 0;
};

}  // namespace rdmad::plan
