// Blocks are independent, so any GPU can run any number of them, in any order.

#include "kernels/gpu/block.h"
#include "kernels/gpu/delta_block.h"
#include "kernels/gpu/fp8_block.h"

namespace rdmad::gpu {
namespace {

struct GlobalMemory {
  template <typename T>
  __device__ T Load(uint64_t address) const {
    return *reinterpret_cast<const T*>(address);
  }

  template <typename T>
  __device__ void Store(uint64_t address, const T& value) const {
    *reinterpret_cast<T*>(address) = value;
  }
};

template <template <typename> typename ThreadBlock, typename Shared>
__device__ __forceinline__ void RunBlock(const Launch& launch) {
  __shared__ Shared shared;
  GlobalMemory memory;
  ThreadBlock<GlobalMemory>(memory, launch, blockIdx.x, shared).Run([](auto step) {
    step(threadIdx.x);
    __syncthreads();
  });
}

}  // namespace

// Four blocks for each multiprocessor leave each thread enough registers for a whole batch.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 4) rdmad_copy(const Launch launch) {
  RunBlock<Block, SharedMemory>(launch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 4) rdmad_fp8(const Launch launch) {
  RunBlock<Fp8Block, Fp8SharedMemory>(launch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) rdmad_encode(const Launch launch) {
  RunBlock<EncodeBlock, EncodeSharedMemory>(launch);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) rdmad_patch(const Launch launch) {
  RunBlock<PatchBlock, PatchSharedMemory>(launch);
}

}  // namespace rdmad::gpu
