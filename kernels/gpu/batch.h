#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/copy.h"
#include "kernels/gpu/delta_ops.h"

namespace rdmad::gpu {

// GPU work that needs only one wait. On a GPU that another process keeps busy, each wait takes up
// to about 2.4 ms, however small the work. The lists run in the order declared. Except in
// `byte_copies`, all memory must be this GPU's, a linked peer's, or host memory pinned for it.
struct Batch {
  // Either side may be any host memory. A large copy to or from the host runs on a copy engine, so
  // it does not compete with kernels for time slices.
  struct ByteCopy {
    std::span<const std::byte> source;
    std::byte* target = nullptr;
  };
  struct Results {
    // Each encoding's size. A size that exceeds the op's room is only an estimate.
    std::vector<uint64_t> delta_bytes;

    std::vector<uint64_t> checksums;
  };

  std::vector<ByteCopy> byte_copies;
  std::vector<CopyOp> copies;
  std::vector<PatchOp> patches;
  std::vector<EncodeOp> encodings;
  std::vector<std::span<const std::byte>> hashed;
};

}  // namespace rdmad::gpu
