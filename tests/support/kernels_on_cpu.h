#pragma once

#include <cstring>

#include "kernels/gpu/block.h"
#include "kernels/gpu/delta_block.h"
#include "kernels/gpu/fp8_block.h"

namespace rdmad::gpu {

// Threads run last first, since a GPU promises no order, and shared memory starts as rubbish.
template <template <typename> typename ThreadBlock, typename Shared, typename Memory>
void RunThreadsOnCpu(Memory& memory, const Launch& launch, uint32_t block) {
  Shared shared;
  std::memset(&shared, 0xCD, sizeof(shared));
  ThreadBlock<Memory>(memory, launch, block, shared).Run([](auto step) {
    for (uint32_t thread = kBlockThreads; thread-- > 0;) step(thread);
  });
}

// Runs one thread block of a kernel's own code.
template <typename Memory>
void RunBlockOnCpu(Kernel kernel, Memory& memory, const Launch& launch, uint32_t block) {
  switch (kernel) {
    case Kernel::kCopy:
      return RunThreadsOnCpu<Block, SharedMemory>(memory, launch, block);
    case Kernel::kFp8:
      return RunThreadsOnCpu<Fp8Block, Fp8SharedMemory>(memory, launch, block);
    case Kernel::kEncode:
      return RunThreadsOnCpu<EncodeBlock, EncodeSharedMemory>(memory, launch, block);
    case Kernel::kPatch:
      return RunThreadsOnCpu<PatchBlock, PatchSharedMemory>(memory, launch, block);
  }
}

}  // namespace rdmad::gpu
