#pragma once

// Hashing, copying and packing, wherever the segments are. All of it blocks. A GPU's errors are
// marked kGpuFailed, so that no rail is blamed for them.

#include <span>
#include <vector>

#include "daemon/actor/runtime.h"
#include "daemon/gpu/gpus.h"
#include "daemon/planner/piece.h"

namespace rdmad {

// Which workers should do this for a segment.
inline Work WorkOn(const Segment& segment, Work on_host = Work::kCompute) {
  return segment.gpu() == nullptr ? on_host : Work::kGpu;
}

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice);

// The slices must be of one segment.
absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& slices,
                                                  ThreadPool& threads);

// Makes what a NIC has just written to the segment visible to the rest of these.
absl::Status SettleReads(const Segment& segment);

// The slice's bytes where the CPU can read them: in place, or else copied into `buffer`.
absl::StatusOr<std::span<const std::byte>> ReadOnHost(const Slice& slice,
                                                      std::vector<std::byte>& buffer);

absl::StatusOr<std::vector<std::byte>> CopyToHost(const Slice& slice);
absl::Status CopyToGpu(std::span<const std::byte> bytes, const Slice& target);

absl::Status CopySlice(Gpus& gpus, const Slice& source, const Slice& target);

// Gathers located cuts of the part that lies in `segment`. Up to 15 bytes after `target` may be
// zeroed.
absl::Status GatherPiece(Gpus& gpus, const PartIndex& part, const SegmentRef& segment,
                         const Cuts& cuts, const Slice& target);
// The same piece where the CPU can read it: in place, or else gathered into `buffer`.
absl::StatusOr<std::span<const std::byte>> GatherOnHost(const PartIndex& part,
                                                        const SegmentRef& segment, const Cuts& cuts,
                                                        std::vector<std::byte>& buffer);

}  // namespace rdmad
