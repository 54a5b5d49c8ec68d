#pragma once

// Hashing and copying for segments on the host or on a GPU. Every function blocks. A GPU's errors
// are marked kGpuFailed, so that no rail is blamed for them.

#include <span>
#include <vector>

#include "daemon/actor/runtime.h"
#include "daemon/gpu/gpus.h"
#include "transports/segment.h"

namespace rdmad::gpu {

// Which workers should hash or copy this segment.
inline Work WorkOn(const Segment& segment, Work on_host = Work::kCompute) {
  return segment.gpu() == nullptr ? on_host : Work::kGpu;
}

// A Batch, described by slices instead of addresses. The lists run in the order of declaration.
struct SliceBatch {
  struct Copy {
    Slice source;
    Slice target;
  };
  struct Delta {
    Slice base;  // Unused in a patch, where `piece` already holds the base.
    Slice piece;
    Slice delta;
  };

  bool empty() const {
    return zeroed.empty() && copies.empty() && gathers.empty() && patches.empty() &&
           encodings.empty() && hashed.empty();
  }

  bool follows_nic = false;   // A NIC has just written some of this to the GPU.
  std::vector<Slice> zeroed;  // None is larger than a GPU's page.
  std::vector<Copy> copies;  // One side is on the GPU. The other is on the host or a reachable GPU.

  // The GPU must be able to reach the memory in the lists below.
  std::vector<CopyOp> gathers;
  std::vector<Delta> patches;
  std::vector<Delta> encodings;
  std::vector<Slice> hashed;
};

// Runs the batch, with a single wait for the GPU. An empty batch does not touch the GPU.
absl::StatusOr<Batch::Results> Run(Gpus& gpus, Gpu& gpu, const SliceBatch& batch);

// The address at which `gpu`'s kernels can reach the slice, or null. Pins host memory if needed.
std::byte* AddressFor(Gpus& gpus, const Gpu& gpu, const Slice& slice);

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice);

// For slices of host memory.
std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices, ThreadPool& threads);
std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices);

}  // namespace rdmad::gpu
