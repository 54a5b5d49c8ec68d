#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/copy.h"
#include "kernels/gpu/delta_ops.h"

namespace rdmad::gpu {

// Work for a GPU that is waited for once. On a GPU that another process keeps busy, each wait takes
// up to about 2.4 ms, however little it is for. The lists run in this order, and a kernel's must
// name only memory that is the GPU's, a linked peer's, or pinned for it.
struct Batch {
  // Either side may also be any host memory. A large copy to or from the host is a copy engine's,
  // which takes no turns with kernels.
  struct ByteCopy {
    std::span<const std::byte> source;
    std::byte* target = nullptr;
  };
  struct Results {
    std::vector<uint64_t> delta_bytes;  // One that is over its room is only an estimate.
    std::vector<uint64_t> checksums;
  };

  std::vector<ByteCopy> byte_copies;
  std::vector<CopyOp> copies;
  std::vector<PatchOp> patches;
  std::vector<EncodeOp> encodings;
  std::vector<std::span<const std::byte>> hashed;
};

}  // namespace rdmad::gpu
