#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "client/tensors/local_shards.h"
#include "kernels/fp8.h"

namespace rdmad::push {

// One pass over some FP8 weights. The ops are batched by processor, so that each GPU and stream
// needs only one launch.
class Fp8Pass {
 public:
  // Requires CanCopy(source, target). If `largest` is not null, Run raises it to the largest
  // magnitude in `ops`.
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

// Sets the targets of the matrices of box `part`, within `values`, which holds box `whole` densely.
void AimAtValues(std::vector<Fp8Op>& matrices, const Box& part, const Box& whole,
                 std::byte* values);

// Returns an error if `largest`, the F32 bits of the weight's largest magnitude, is not finite.
absl::Status CheckFinite(const tensors::LocalShard& weight, uint32_t largest);

}  // namespace rdmad::push
