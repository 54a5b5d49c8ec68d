#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "client/tensors/local_shards.h"
#include "kernels/fp8.h"

namespace rdmad::push {

// One pass over some FP8 weights, sorted by what will run it, so that each GPU and stream gets one
// launch for all that it can reach.
class Fp8Pass {
 public:
  // CanCopy must hold. The largest magnitude among the ops goes to `largest`, unless that is null.
  void Add(const std::vector<Fp8Op>& ops, const tensors::Place& source,
           const tensors::Place& target, uint32_t* largest = nullptr);

  absl::Status Run(ThreadPool& threads) const;

 private:
  struct Batch {
    tensors::Place source;
    tensors::Place target;
    std::vector<Fp8Op> ops;
    std::vector<uint32_t*> results;
  };

  std::map<std::tuple<Gpu*, GpuStream, Gpu*, bool>, Batch> batches_;
};

// Gives the matrices of box `part` their targets, in memory that holds box `whole` densely.
void AimAtValues(std::vector<Fp8Op>& matrices, const Box& part, const Box& whole,
                 std::byte* values);

// `largest` is the largest magnitude in the weight.
absl::Status CheckFinite(const tensors::LocalShard& weight, uint32_t largest);

}  // namespace rdmad::push
