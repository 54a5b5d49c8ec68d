#pragma once

#include <vector>

#include "client/tensors/local_shards.h"

namespace rdmad::push {

// Quantises weights to FP8 and writes their scales. Needs one launch for each GPU and stream, or
// two if some weights have a per-tensor scale. Leaves gaps for CutParts, where a scale depends on
// another shard. The shards must outlive the Quantiser. Run may be called more than once.
class Quantiser {
 public:
  // Call it for each shard that AwaitsFp8, in the layout's order. `dense` receives the result, and
  // must have room for shard.size_bytes().
  void Add(const tensors::LocalShard& shard, std::byte* dense);

  // `target` is where all the `dense` memory is, and CanCopy must hold between it and each shard.
  // Fails if a weight is not finite.
  absl::Status Run(const tensors::Place& target, ThreadPool& threads) const;

 private:
  struct Weight {
    const tensors::LocalShard* shard;
    std::byte* values;
    std::byte* scales = nullptr;
  };

  std::vector<Weight> weights_;
};

}  // namespace rdmad::push
