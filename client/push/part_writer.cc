#include "client/push/part_writer.h"

#include <algorithm>
#include <array>
#include <future>
#include <utility>

#include "client/push/quantiser.h"
#include "client/tensors/fp8_shards.h"
#include "common/status.h"
#include "kernels/checksum.h"
#include "kernels/hashed_write.h"

namespace rdmad::push {
namespace {

using tensors::LocalShard;

// The checksums must fit in one gRPC message. If there are more, none are sent, and the daemon
// computes those that it needs.
constexpr size_t kMostChecksumsSent = 200'000;

// Progress is reported after this many blocks, which is enough to keep all the copy threads busy.
constexpr size_t kBlocksBetweenReports = 64;

// Bytes that do not fit on the GPU spill to the host in steps of this size. The CPU hashes one step
// while the GPU writes the next.
constexpr uint64_t kSpillStepBytes = 256 * kMiB;
constexpr std::array<std::byte, kShardAlignmentBytes> kPadding = {};

absl::Status MalformedArrangement() {
  return Internal("the daemon's arrangement does not fit the shards");
}

}  // namespace

uint64_t PartWriter::ChooseGpuBytes(absl::Span<const LocalShard> shards, uint64_t offered_bytes) {
  uint64_t weight_start = 0;
  for (uint64_t start = 0; const LocalShard& shard : shards) {
    if (shard.fp8 && !shard.IsScales()) weight_start = start;
    if (shard.IsScales() && shard.size_bytes() > 0 && start == offered_bytes) return weight_start;
    start += RoundUp(shard.size_bytes(), kShardAlignmentBytes);
  }
  return offered_bytes;
}

PartWriter::PartWriter(const Target& target, ThreadPool& threads,
                       absl::Span<const LocalShard> shards, bool has_replicas)
    : target_(target), threads_(threads), shard_count_(shards.size()) {
  std::vector<Block> blocks;
  for (uint64_t at = 0; at < target.size_bytes; at += kPartBlockBytes) {
    blocks.push_back({at, std::min(at + kPartBlockBytes, target.size_bytes)});
  }
  SetBlocks(std::move(blocks));
  // In host memory, the daemon hashes just the replicated shards itself. On a GPU it is faster to
  // hash every shard here.
  if (has_replicas && target.gpu_bytes > 0 && shards.size() <= kMostChecksumsSent) {
    shard_checksums_.emplace();
  }
}

absl::StatusOr<std::vector<PartWriter::Location>> PartWriter::Append(
    absl::Span<const LocalShard> shards, const ProgressCallback& on_progress) {
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(shards));
  std::vector<Location> locations;
  Batch batch;
  Quantiser for_gpu;
  Quantiser for_host;
  for (const LocalShard& shard : shards) {
    RDMAD_ASSIGN_OR_RETURN(const Location start, Reserve(shard.size_bytes()));
    locations.push_back(start);
    has_gaps_ = has_gaps_ || tensors::SharesScales(shard);
    if (shard.AwaitsFp8()) {
      (start.place.on_host ? for_host : for_gpu).Add(shard, start.data);
      Pad(start, shard.size_bytes(), batch);
      batch.bytes += shard.size_bytes();
      batch.is_all_on_host = false;
    } else if (shard.size_bytes() > 0) {
      RDMAD_ASSIGN_OR_RETURN(CopyOp op, shard.PlanCopyTo(start.data));
      Add(std::move(op), shard.place, start.place, batch);
    }
  }
  RDMAD_RETURN_IF_ERROR(for_gpu.Run(target_.on_gpu.place, threads_));
  RDMAD_RETURN_IF_ERROR(for_host.Run(target_.on_host.place, threads_));
  locations_.insert(locations_.end(), locations.begin(), locations.end());
  const bool is_whole_part = shards.size() == shard_count_ && !has_gaps_;
  const bool is_all_on_gpu = target_.gpu_bytes == target_.size_bytes;
  if (shard_checksums_ && is_all_on_gpu) {
    for (size_t i = 0; i < shards.size(); ++i)
      whole_shards_.emplace_back(locations[i].data, shards[i].size_bytes());
  }
  RDMAD_RETURN_IF_ERROR(Run(std::move(batch), is_whole_part, on_progress));
  if (!shard_checksums_ || is_all_on_gpu) return locations;

  if (is_whole_part && std::ranges::none_of(shards, &LocalShard::AwaitsFp8)) {
    RDMAD_RETURN_IF_ERROR(HashSources(shards));
  } else {
    shard_checksums_.reset();
  }
  return locations;
}

absl::Status PartWriter::Arrange(absl::Span<const LocalShard> shards,
                                 const v1::Arrangement& arrangement,
                                 const ProgressCallback& on_progress) {
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(shards));
  Batch batch;
  std::vector<Block> blocks;
  for (const v1::Arrangement::Block& described : arrangement.blocks()) {
    Block& block = blocks.emplace_back(Block{end_bytes_, end_bytes_});
    for (const v1::Arrangement::Series& series : described.series()) {
      const Box box = ReadBox(series.box());
      for (const uint32_t index : series.shards()) {
        if (index >= shards.size() || !shards[index].box.Contains(box))
          return MalformedArrangement();
        const LocalShard& shard = shards[index];
        const uint64_t size_bytes = ByteCount(shard.dtype, box);
        block.end_bytes = end_bytes_ + size_bytes;
        RDMAD_ASSIGN_OR_RETURN(const Location start, Reserve(size_bytes));
        RDMAD_ASSIGN_OR_RETURN(CopyOp op, shard.PlanCopyTo(start.data, box));
        Add(std::move(op), shard.place, start.place, batch);
      }
    }
  }
  SetBlocks(std::move(blocks));
  RDMAD_RETURN_IF_ERROR(Run(std::move(batch), /*is_whole_part=*/true, on_progress));
  return shard_checksums_ ? HashSources(shards) : absl::OkStatus();
}

absl::Status PartWriter::Finish(v1::EndPushRequest& request) {
  if (std::exchange(has_gaps_, false)) {
    RDMAD_RETURN_IF_ERROR(MendSeam());
    HashOnHost(end_bytes_);
  }
  request.set_gpu_bytes(target_.gpu_bytes);
  if (target_.gpu_bytes > 0 && !has_hashed_on_gpu_) RDMAD_RETURN_IF_ERROR(HashOnGpu());
  if (blocks_.size() <= kMostChecksumsSent) {
    request.mutable_block_checksums()->Add(block_checksums_.begin(), block_checksums_.end());
  }
  if (shard_checksums_) {
    request.mutable_checksums()->Add(shard_checksums_->begin(), shard_checksums_->end());
  }
  return absl::OkStatus();
}

// ---- Copying

PartWriter::Location PartWriter::Locate(uint64_t offset_bytes) const {
  const bool is_on_gpu = offset_bytes < target_.gpu_bytes || target_.on_host.data == nullptr;
  const Location& segment = is_on_gpu ? target_.on_gpu : target_.on_host;
  return {segment.data + offset_bytes, segment.place};
}

absl::StatusOr<PartWriter::Location> PartWriter::Reserve(uint64_t size_bytes) {
  const uint64_t limit = end_bytes_ < target_.gpu_bytes ? target_.gpu_bytes : target_.size_bytes;
  if (size_bytes > 0 && end_bytes_ + size_bytes > limit)
    return Internal("the segment is too small");
  return Locate(std::exchange(end_bytes_, end_bytes_ + RoundUp(size_bytes, kShardAlignmentBytes)));
}

void PartWriter::Add(CopyOp op, const tensors::Place& source, const tensors::Place& target,
                     Batch& batch) {
  batch.bytes += op.TotalBytes();
  if (source.on_host && target.on_host) return batch.on_host.push_back(std::move(op));
  batch.is_all_on_host = false;
  if (source.on_host || source.gpu != target.gpu) {
    Pad({op.target, target}, op.TotalBytes(), batch);
    batch.others.Add(std::move(op), source, target);
  } else if (target.on_host) {
    batch.spilled.emplace_back(source.stream, std::move(op));
  } else {
    batch.on_gpu[source.stream].push_back(std::move(op));
  }
}

void PartWriter::Pad(const Location& start, uint64_t size_bytes, Batch& batch) {
  const uint64_t padding = RoundUp(size_bytes, kShardAlignmentBytes) - size_bytes;
  if (padding == 0) return;
  batch.others.Add({kPadding.data(), start.data + size_bytes, padding}, {}, start.place);
}

absl::Status PartWriter::Run(Batch batch, bool is_whole_part, const ProgressCallback& on_progress) {
  const auto report = [&](uint64_t done) {
    if (on_progress) on_progress(std::min(done, batch.bytes), batch.bytes);
  };
  if (is_whole_part && batch.is_all_on_host && target_.gpu_bytes == 0) {
    std::vector<std::span<std::byte>> blocks;
    blocks.reserve(blocks_.size());
    for (const Block& block : blocks_) blocks.push_back(OnHost(block));
    const size_t step = on_progress ? kBlocksBetweenReports : blocks.size();
    for (size_t first = 0; first < blocks.size(); first += step) {
      if (first > 0) report(blocks_[first].start_bytes);
      std::ranges::copy(
          CopyAndChecksum(batch.on_host, absl::MakeSpan(blocks).subspan(first, step), threads_),
          &block_checksums_[first]);
    }
  } else {
    for (CopyOp& op : batch.on_host) {
      Pad({op.target}, op.TotalBytes(), batch);
      batch.others.Add(std::move(op), {}, {});
    }
    RDMAD_RETURN_IF_ERROR(
        batch.others.Run(threads_, on_progress ? report : std::function<void(uint64_t)>()));
    RDMAD_RETURN_IF_ERROR(RunOnGpu(batch, is_whole_part));
    RDMAD_RETURN_IF_ERROR(MendSeam());
    RDMAD_RETURN_IF_ERROR(Spill(batch));
    HashOnHost(end_bytes_);  // Hash after each batch, while a small batch is still in the cache.
  }
  report(batch.bytes);
  return absl::OkStatus();
}

// These are the batch's last writes to the GPU, so the last launch can also compute the checksums.
absl::Status PartWriter::RunOnGpu(const Batch& batch, bool is_whole_part) {
  for (size_t left = batch.on_gpu.size(); const auto& [stream, ops] : batch.on_gpu) {
    const bool ends_part = --left == 0 && is_whole_part;
    RDMAD_RETURN_IF_ERROR(ends_part ? HashOnGpu(ops, stream)
                                    : target_.on_gpu.place.gpu->Pack(ops, stream));
  }
  return absl::OkStatus();
}

// Copies from the GPU to host memory. The CPU hashes these blocks, because the GPU would have to
// read them back across PCIe.
absl::Status PartWriter::Spill(const Batch& batch) {
  std::future<void> hashed;
  std::vector<CopyOp> step;
  for (auto next = batch.spilled.begin(); next != batch.spilled.end(); step.clear()) {
    GpuStream stream = next->first;
    for (uint64_t bytes = 0;
         next != batch.spilled.end() && next->first == stream && bytes < kSpillStepBytes; ++next) {
      bytes += step.emplace_back(next->second).TotalBytes();
    }
    RDMAD_RETURN_IF_ERROR(target_.on_host.place.gpu->Pack(step, stream));
    if (hashed.valid()) hashed.get();
    if (next == batch.spilled.end()) break;
    hashed = std::async(std::launch::async | std::launch::deferred, &PartWriter::HashOnHost, this,
                        static_cast<uint64_t>(next->second.target - target_.on_host.data));
  }
  return absl::OkStatus();
}

// ---- Hashing

void PartWriter::SetBlocks(std::vector<Block> blocks) {
  blocks_ = std::move(blocks);
  block_checksums_.assign(blocks_.size(), 0);
  next_on_host_ =
      std::ranges::upper_bound(blocks_, target_.gpu_bytes, {}, &Block::end_bytes) - blocks_.begin();
}

std::span<std::byte> PartWriter::OnHost(const Block& block) const {
  return {target_.on_host.data + block.start_bytes, block.end_bytes - block.start_bytes};
}

// One block may start on the GPU and end on the host. Copies its GPU bytes to the host, so that the
// CPU can hash the whole block.
absl::Status PartWriter::MendSeam() {
  if (has_gaps_ || next_on_host_ == blocks_.size()) return absl::OkStatus();
  const auto [start, end] = blocks_[next_on_host_];
  if (start >= target_.gpu_bytes || end > end_bytes_) return absl::OkStatus();
  return target_.on_gpu.place.gpu->CopyBytes(
      target_.on_host.data + start, {target_.on_gpu.data + start, target_.gpu_bytes - start});
}

void PartWriter::HashOnHost(uint64_t written_bytes) {
  if (has_gaps_) return;
  const size_t first = next_on_host_;
  while (next_on_host_ < blocks_.size() && blocks_[next_on_host_].end_bytes <= written_bytes) {
    ++next_on_host_;
  }
  threads_.ParallelFor(next_on_host_ - first, [&](size_t i) {
    block_checksums_[first + i] = Checksum(OnHost(blocks_[first + i]));
  });
}

// Runs `last_copies`, then hashes the GPU's blocks and whole shards, all in one call to the GPU.
absl::Status PartWriter::HashOnGpu(absl::Span<const CopyOp> last_copies, Gpu::Stream stream) {
  std::vector<std::span<const std::byte>> ranges;
  for (const auto [start, end] : blocks_) {
    if (end <= target_.gpu_bytes) ranges.emplace_back(target_.on_gpu.data + start, end - start);
  }
  const auto blocks = std::ssize(ranges);
  ranges.insert(ranges.end(), whole_shards_.begin(), whole_shards_.end());
  RDMAD_ASSIGN_OR_RETURN(const auto checksums,
                         target_.on_gpu.place.gpu->Snapshot(last_copies, ranges, stream));
  has_hashed_on_gpu_ = true;
  std::copy_n(checksums.begin(), blocks, block_checksums_.begin());
  if (!whole_shards_.empty()) shard_checksums_->assign(checksums.begin() + blocks, checksums.end());
  return absl::OkStatus();
}

// Hashes each shard from the caller's memory. For a part that is arranged or partly on the host,
// and so does not hold every shard whole on the GPU.
absl::Status PartWriter::HashSources(absl::Span<const LocalShard> shards) {
  std::map<GpuStream, std::pair<std::vector<size_t>, std::vector<CopyOp>>> by_stream;
  shard_checksums_->assign(shards.size(), Checksum({}));
  for (size_t i = 0; i < shards.size(); ++i) {
    const LocalShard& shard = shards[i];
    if (shard.size_bytes() == 0) continue;
    if (shard.place.on_host || shard.place.gpu != target_.on_gpu.place.gpu) {
      shard_checksums_.reset();
      return absl::OkStatus();
    }
    auto& [indexes, ops] = by_stream[shard.place.stream];
    indexes.push_back(i);
    RDMAD_ASSIGN_OR_RETURN(ops.emplace_back(), shard.PlanCopyTo(target_.on_gpu.data));
  }
  for (const auto& [stream, batch] : by_stream) {
    const auto& [indexes, ops] = batch;
    RDMAD_ASSIGN_OR_RETURN(const auto checksums,
                           target_.on_gpu.place.gpu->ChecksumSources(ops, stream));
    for (size_t i = 0; i < indexes.size(); ++i) (*shard_checksums_)[indexes[i]] = checksums[i];
  }
  return absl::OkStatus();
}

}  // namespace rdmad::push
