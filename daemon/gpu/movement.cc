#include "daemon/gpu/movement.h"

#include <algorithm>

#include "common/status.h"
#include "kernels/checksum.h"

namespace rdmad::gpu {
namespace {

absl::Status BlameGpu(const Gpu& gpu, const absl::Status& result) {
  return Diagnose(Problem::kGpuFailed, WithContext(result, "on " + gpu.info().uuid));
}

std::span<const std::byte> Zeros(uint64_t size_bytes) {
  static const auto* const zeros = new std::vector<std::byte>(kGpuPageBytes);
  return std::span(*zeros).first(size_bytes);
}

void AddByteCopies(Gpus& gpus, const Gpu& gpu, const SliceBatch::Copy& copy, Batch& batch) {
  const auto address_of = [&](const Slice& side) {
    std::byte* reached = AddressFor(gpus, gpu, side);
    return reached != nullptr ? reached : side.data();
  };
  const std::byte* source = address_of(copy.source);
  std::byte* target = address_of(copy.target);
  const Slice& cut_by = copy.source.segment->gpu() == nullptr ? copy.source : copy.target;
  constexpr uint64_t kChunkBytes = PinnedMapping::kChunkBytes;
  for (uint64_t done = 0; done < cut_by.size_bytes;) {
    const uint64_t size = std::min(cut_by.size_bytes - done,
                                   kChunkBytes - ((cut_by.offset_bytes + done) % kChunkBytes));
    batch.byte_copies.push_back({{source + done, size}, target + done});
    done += size;
  }
}

}  // namespace

absl::StatusOr<Batch::Results> Run(Gpus& gpus, Gpu& gpu, const SliceBatch& batch) {
  if (batch.empty()) return Batch::Results();
  bool reaches_all = true;
  const auto reach = [&](const Slice& slice) {
    std::byte* address = AddressFor(gpus, gpu, slice);
    reaches_all = reaches_all && address != nullptr;
    return std::span(address, address == nullptr ? 0 : slice.size_bytes);
  };
  Batch work = {.copies = batch.gathers};
  for (const Slice& slice : batch.zeroed) {
    if (slice.segment->gpu() == nullptr) {
      std::ranges::fill(slice.bytes(), std::byte{0});
    } else {
      work.byte_copies.push_back({Zeros(slice.size_bytes), slice.data()});
    }
  }
  for (const SliceBatch::Copy& copy : batch.copies) AddByteCopies(gpus, gpu, copy, work);
  for (const SliceBatch::Delta& patch : batch.patches) {
    work.patches.push_back({reach(patch.delta), reach(patch.piece)});
  }
  for (const auto& [base, piece, delta] : batch.encodings) {
    work.encodings.push_back({reach(base).data(), reach(piece), reach(delta)});
  }
  for (const Slice& slice : batch.hashed) work.hashed.emplace_back(reach(slice));
  if (!reaches_all) return BlameGpu(gpu, Unavailable("host memory could not be pinned"));

  if (batch.follows_nic) RDMAD_RETURN_IF_ERROR(BlameGpu(gpu, gpu.context().FlushRdmaWrites()));
  absl::StatusOr<Batch::Results> results = gpu.Run(work);
  return results.ok() ? results : BlameGpu(gpu, results.status());
}

std::byte* AddressFor(Gpus& gpus, const Gpu& gpu, const Slice& slice) {
  const Segment& segment = *slice.segment;
  if (segment.gpu() == nullptr) return gpus.Pin(gpu, slice);
  const bool reaches =
      segment.gpu().get() == &gpu || segment.gpu_memory().AdmitPeer(gpu.info()).ok();
  return reaches ? slice.data() : nullptr;
}

absl::StatusOr<uint64_t> ChecksumOf(const Slice& slice) {
  Gpu* gpu = slice.segment->gpu().get();
  if (gpu == nullptr) return Checksum(slice.bytes());
  const absl::StatusOr<std::vector<uint64_t>> checksums = gpu->Checksum({slice.bytes()});
  if (!checksums.ok()) return BlameGpu(*gpu, checksums.status());
  return checksums->front();
}

std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices, ThreadPool& threads) {
  std::vector<uint64_t> checksums(slices.size());
  threads.ParallelFor(slices.size(),
                      [&](size_t i) { checksums[i] = Checksum(slices[i].bytes(), threads); });
  return checksums;
}

std::vector<uint64_t> ChecksumsOf(const std::vector<Slice>& slices) {
  ThreadPool this_thread("", 0);
  return ChecksumsOf(slices, this_thread);
}

}  // namespace rdmad::gpu
