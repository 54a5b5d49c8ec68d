#pragma once

// Hashing and copying, wherever the segments are. All of it blocks. A GPU's errors are
// marked kGpuFailed, so that no rail is blamed for them.

#include <span>
#include <vector>

#include "common/units.h"
#include "daemon/actor/runtime.h"
#include "daemon/gpu/gpus.h"
#include "transports/segment.h"

namespace rdmad::gpu {

// Which workers should do this for a segment.
inline Work WorkOn(const Segment& segment, Work on_host = Work::kCompute) {
  return segment.gpu() == nullptr ? on_host : Work::kGpu;
}

// Marks a failed `result` as that GPU's.
absl::Status BlameGpu(const Gpu& gpu, const absl::Status& result);

// Where the kernels of `gpu` can reach the slice, or null.
std::byte* AddressFor(Gpus& gpus, const Gpu& gpu, const Slice& slice);

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice);

// The slices must be of one segment.
absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& slices,
                                                  ThreadPool& threads);
absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& slices);

// A launch waits a millisecond or two for its turn, in which a fast NIC brings about this much.
inline constexpr uint64_t kGpuHashBatchBytes = 128 * kMiB;

// How much of a segment is worth hashing in one call. Zero if a call costs nothing by itself.
uint64_t HashBatchBytes(const Segment& segment);

// Makes what a NIC has just written to the segment visible to the rest of these.
absl::Status SettleReads(const Segment& segment);

// The slice's bytes where the CPU can read them: in place, or else copied into `buffer`.
absl::StatusOr<std::span<const std::byte>> ReadOnHost(const Slice& slice,
                                                      std::vector<std::byte>& buffer);

absl::StatusOr<std::vector<std::byte>> CopyToHost(const Slice& slice);
absl::Status CopyToGpu(std::span<const std::byte> bytes, const Slice& target);

absl::Status CopySlice(Gpus& gpus, const Slice& source, const Slice& target);

}  // namespace rdmad::gpu
