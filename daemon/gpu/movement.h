#pragma once

// Hashing and copying, wherever the segments are. All of it blocks. A GPU's errors are
// marked kGpuFailed, so that no rail is blamed for them.

#include <span>
#include <vector>

#include "daemon/actor/runtime.h"
#include "daemon/gpu/gpus.h"
#include "transports/segment.h"

namespace rdmad::gpu {

// Which workers should do this for a segment.
inline Work WorkOn(const Segment& segment, Work on_host = Work::kCompute) {
  return segment.gpu() == nullptr ? on_host : Work::kGpu;
}

// A Batch, of slices. The lists run in this order.
struct SliceBatch {
  struct Copy {
    Slice source;
    Slice target;
  };
  struct Delta {
    Slice base;  // Not for a patch, whose piece already holds it.
    Slice piece;
    Slice delta;
  };

  bool empty() const {
    return zeroed.empty() && copies.empty() && gathers.empty() && patches.empty() &&
           encodings.empty() && hashed.empty();
  }

  bool follows_nic = false;   // A NIC has just written some of this to the GPU.
  std::vector<Slice> zeroed;  // None is larger than a GPU's page.
  std::vector<Copy> copies;   // One side is on the GPU, and the other on the host or in its reach.

  // The GPU must reach all of these.
  std::vector<CopyOp> gathers;
  std::vector<Delta> patches;
  std::vector<Delta> encodings;
  std::vector<Slice> hashed;
};

// Waits for the GPU once, or not at all if the batch is empty.
absl::StatusOr<Batch::Results> Run(Gpus& gpus, Gpu& gpu, const SliceBatch& batch);

// Where the kernels of `gpu` can reach the slice, or null. This pins host memory for it.
std::byte* AddressFor(Gpus& gpus, const Gpu& gpu, const Slice& slice);

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice);

// For slices of host memory.
std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices, ThreadPool& threads);
std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices);

}  // namespace rdmad::gpu
