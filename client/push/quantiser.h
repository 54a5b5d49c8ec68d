#pragma once

#include <vector>

#include "client/tensors/local_shards.h"

namespace rdmad::push {

// Makes FP8 weights and their scales, with one launch for each GPU and stream, or two if some have
// one scale for the tensor. It leaves gaps for CutParts, where a scale depends on another shard.
// The shards must outlive it, and it may run again.
class Quantiser {
 public:
  // Takes each shard that AwaitsFp8, in the layout's order, with dense memory of its size.
  void Add(const tensors::LocalShard& shard, std::byte* dense);

  // CanCopy must hold for `target`, where all that memory is. A weight that is not finite is an
  // error.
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
