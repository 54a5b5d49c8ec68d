#include "daemon/gpu/movement.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"
#include "kernels/checksum.h"

namespace rdmad::gpu {

absl::Status BlameGpu(const Gpu& gpu, const absl::Status& result) {
  return Diagnose(Problem::kGpuFailed, WithContext(result, "on " + gpu.info().uuid));
}

std::byte* AddressFor(Gpus& gpus, const Gpu& gpu, const Slice& slice) {
  const Segment& segment = *slice.segment;
  if (segment.gpu() != nullptr) {
    const bool reaches =
        segment.gpu().get() == &gpu || segment.gpu_memory().AdmitPeer(gpu.info()).ok();
    return reaches ? slice.data() : nullptr;
  }
  std::byte* pinned = segment.id() == Segment::kUnlisted ? gpus.PinPool(gpu, segment) : nullptr;
  return pinned == nullptr ? nullptr : pinned + slice.offset_bytes;
}

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice) {
  Gpu* gpu = slice.segment->gpu().get();
  if (gpu == nullptr) return Checksum(slice.bytes());
  const absl::StatusOr<std::vector<uint64_t>> checksums = gpu->Checksum({slice.bytes()});
  if (!checksums.ok()) return BlameGpu(*gpu, checksums.status());
  return checksums->front();
}

absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& slices,
                                                  ThreadPool& threads) {
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(slices.size());
  for (const Slice& slice : slices) ranges.emplace_back(slice.bytes());
  if (Gpu* gpu = slices.empty() ? nullptr : slices.front().segment->gpu().get()) {
    absl::StatusOr<std::vector<uint64_t>> checksums = gpu->Checksum(ranges);
    return checksums.ok() ? checksums : BlameGpu(*gpu, checksums.status());
  }
  std::vector<uint64_t> checksums(ranges.size());
  threads.ParallelFor(ranges.size(),
                      [&](size_t i) { checksums[i] = Checksum(ranges[i], threads); });
  return checksums;
}

absl::StatusOr<std::vector<uint64_t>> ChecksumsOf(const std::vector<Slice>& slices) {
  ThreadPool this_thread("", 0);
  return ChecksumsOf(slices, this_thread);
}

uint64_t HashBatchBytes(const Segment& segment) {
  return segment.gpu() == nullptr ? 0 : kGpuHashBatchBytes;
}

absl::Status SettleReads(const Segment& segment) {
  const Gpu* gpu = segment.gpu().get();
  return gpu == nullptr ? absl::OkStatus() : BlameGpu(*gpu, gpu->context().FlushRdmaWrites());
}

absl::StatusOr<std::span<const std::byte>> ReadOnHost(const Slice& slice,
                                                      std::vector<std::byte>& buffer) {
  Gpu* gpu = slice.segment->gpu().get();
  if (gpu == nullptr) return slice.bytes();
  buffer.resize(slice.size_bytes);
  RDMAD_RETURN_IF_ERROR(BlameGpu(*gpu, gpu->CopyBytes(buffer.data(), slice.bytes())));
  return buffer;
}

absl::StatusOr<std::vector<std::byte>> CopyToHost(const Slice& slice) {
  std::vector<std::byte> buffer;
  RDMAD_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, ReadOnHost(slice, buffer));
  if (buffer.empty()) buffer.assign(bytes.begin(), bytes.end());
  return buffer;
}

absl::Status CopyToGpu(std::span<const std::byte> bytes, const Slice& target) {
  Gpu& gpu = *target.segment->gpu();
  return BlameGpu(gpu, gpu.CopyBytes(target.data(), bytes));
}

absl::Status CopySlice(Gpus& gpus, const Slice& source, const Slice& target) {
  Gpu* from = source.segment->gpu().get();
  Gpu* to = target.segment->gpu().get();
  if (from != nullptr) {
    std::byte* reachable = AddressFor(gpus, *from, target);
    if (reachable == nullptr && to == nullptr) reachable = target.data();
    if (reachable != nullptr) return BlameGpu(*from, from->CopyBytes(reachable, source.bytes()));
  }
  std::vector<std::byte> buffer;
  RDMAD_ASSIGN_OR_RETURN(std::span<const std::byte> bytes, ReadOnHost(source, buffer));
  if (to == nullptr) {
    std::memcpy(target.data(), bytes.data(), bytes.size());
    return absl::OkStatus();
  }
  if (const std::byte* pinned = from == nullptr ? AddressFor(gpus, *to, source) : nullptr) {
    bytes = {pinned, bytes.size()};
  }
  return CopyToGpu(bytes, target);
}

}  // namespace rdmad::gpu
