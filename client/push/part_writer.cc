#include "client/push/part_writer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "client/push/quantiser.h"
#include "common/status.h"
#include "kernels/checksum.h"
#include "kernels/hashed_write.h"

namespace rdmad::push {
namespace {

using tensors::LocalShard;

// They must fit in one message. Beyond this, the daemon takes those that it needs.
constexpr size_t kMostChecksumsSent = 200'000;

constexpr size_t kBlocksBetweenReports = 64;
constexpr std::array<std::byte, kShardAlignmentBytes> kPadding = {};

absl::Status MalformedArrangement() {
  return Internal("the daemon's arrangement does not fit the shards");
}

}  // namespace

PartWriter::PartWriter(std::span<std::byte> segment, const tensors::Place& place,
                       ThreadPool& threads, absl::Span<const LocalShard> shards, bool has_replicas)
    : segment_(segment), place_(place), threads_(threads), shard_count_(shards.size()) {
  uint64_t size_bytes = 0;
  for (const LocalShard& shard : shards) {
    size_bytes = RoundUp(size_bytes, kShardAlignmentBytes) + shard.size_bytes();
  }
  size_bytes = std::min(size_bytes, segment_.size());
  for (uint64_t at = 0; at < size_bytes; at += kPartBlockBytes) {
    blocks_.emplace_back(segment_.data() + at, std::min(kPartBlockBytes, size_bytes - at));
  }
  // The daemon hashes replicas in host memory by itself, and only those. A GPU is faster with all.
  if (has_replicas && !place_.on_host && shards.size() <= kMostChecksumsSent) {
    shard_checksums_.emplace();
  }
}

absl::StatusOr<std::vector<std::byte*>> PartWriter::Append(absl::Span<const LocalShard> shards,
                                                           const ProgressCallback& on_progress) {
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(shards));
  std::vector<std::byte*> places;
  Batch batch;
  Quantiser quantiser;
  for (const LocalShard& shard : shards) {
    RDMAD_ASSIGN_OR_RETURN(std::byte* const start, Reserve(shard.size_bytes()));
    places.push_back(start);
    if (shard.AwaitsFp8()) {
      quantiser.Add(shard, start);
      Pad(start, shard.size_bytes(), batch);
      batch.bytes += shard.size_bytes();
      batch.is_all_on_host = false;
    } else if (shard.size_bytes() > 0) {
      RDMAD_ASSIGN_OR_RETURN(CopyOp op, shard.PlanCopyTo(start));
      Add(std::move(op), shard.place, batch);
    }
  }
  RDMAD_RETURN_IF_ERROR(quantiser.Run(place_, threads_));
  RDMAD_RETURN_IF_ERROR(Run(std::move(batch), shards.size() == shard_count_, on_progress));
  if (shard_checksums_) {
    for (size_t i = 0; i < shards.size(); ++i)
      whole_shards_.emplace_back(places[i], shards[i].size_bytes());
  }
  return places;
}

absl::Status PartWriter::Arrange(absl::Span<const LocalShard> shards,
                                 const v1::Arrangement& arrangement,
                                 const ProgressCallback& on_progress) {
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(shards));
  Batch batch;
  blocks_.clear();
  for (const v1::Arrangement::Block& block : arrangement.blocks()) {
    std::byte* const block_start = segment_.data() + end_bytes_;
    std::byte* block_end = block_start;
    for (const v1::Arrangement::Series& series : block.series()) {
      const Box box = ReadBox(series.box());
      for (const uint32_t index : series.shards()) {
        if (index >= shards.size() || !shards[index].box.Contains(box))
          return MalformedArrangement();
        const LocalShard& shard = shards[index];
        RDMAD_ASSIGN_OR_RETURN(std::byte* const start, Reserve(ByteCount(shard.dtype, box)));
        RDMAD_ASSIGN_OR_RETURN(CopyOp op, shard.PlanCopyTo(start, box));
        block_end = start + op.TotalBytes();
        Add(std::move(op), shard.place, batch);
      }
    }
    blocks_.emplace_back(block_start, block_end);
  }
  RDMAD_RETURN_IF_ERROR(Run(std::move(batch), /*is_whole_part=*/true, on_progress));
  return shard_checksums_ ? HashSources(shards) : absl::OkStatus();
}

absl::Status PartWriter::Finish(v1::EndPushRequest& request) {
  if (!place_.on_host) RDMAD_RETURN_IF_ERROR(HashOnGpu());
  if (blocks_.size() <= kMostChecksumsSent) {
    request.mutable_block_checksums()->Add(block_checksums_.begin(), block_checksums_.end());
  }
  if (shard_checksums_) {
    request.mutable_checksums()->Add(shard_checksums_->begin(), shard_checksums_->end());
  }
  return absl::OkStatus();
}

// ---- Copying

absl::StatusOr<std::byte*> PartWriter::Reserve(uint64_t size_bytes) {
  const uint64_t padded = RoundUp(size_bytes, kShardAlignmentBytes);
  if (padded > segment_.size() - end_bytes_) return Internal("the segment is too small");
  return segment_.data() + std::exchange(end_bytes_, end_bytes_ + padded);
}

void PartWriter::Add(CopyOp op, const tensors::Place& source, Batch& batch) const {
  batch.bytes += op.TotalBytes();
  if (source.on_host && place_.on_host) return batch.on_host.push_back(std::move(op));
  batch.is_all_on_host = false;
  if (!source.on_host && source.gpu == place_.gpu) {
    return batch.on_gpu[source.stream].push_back(std::move(op));
  }
  Pad(op.target, op.TotalBytes(), batch);
  batch.others.Add(std::move(op), source, place_);
}

void PartWriter::Pad(std::byte* start, uint64_t size_bytes, Batch& batch) const {
  const uint64_t padding = RoundUp(size_bytes, kShardAlignmentBytes) - size_bytes;
  if (padding > 0) batch.others.Add({kPadding.data(), start + size_bytes, padding}, {}, place_);
}

absl::Status PartWriter::Run(Batch batch, bool is_whole_part, const ProgressCallback& on_progress) {
  const auto report = [&](uint64_t done) {
    if (on_progress) on_progress(std::min(done, batch.bytes), batch.bytes);
  };
  if (is_whole_part && batch.is_all_on_host && place_.on_host) {
    const size_t step = on_progress ? kBlocksBetweenReports : blocks_.size();
    for (size_t first = 0; first < blocks_.size(); first += step) {
      if (first > 0) report(blocks_[first].data() - segment_.data());
      std::ranges::copy(
          CopyAndChecksum(batch.on_host, absl::MakeSpan(blocks_).subspan(first, step), threads_),
          std::back_inserter(block_checksums_));
    }
  } else {
    for (CopyOp& op : batch.on_host) {
      Pad(op.target, op.TotalBytes(), batch);
      batch.others.Add(std::move(op), {}, place_);
    }
    for (const auto& [stream, ops] : batch.on_gpu)
      RDMAD_RETURN_IF_ERROR(place_.gpu->Pack(ops, stream));
    RDMAD_RETURN_IF_ERROR(
        batch.others.Run(threads_, on_progress ? report : std::function<void(uint64_t)>()));
    if (place_.on_host) HashWrittenBlocks();
  }
  report(batch.bytes);
  return absl::OkStatus();
}

// ---- Hashing in a pass of its own

// After each batch, while a small one is still in the cache.
void PartWriter::HashWrittenBlocks() {
  const size_t first = block_checksums_.size();
  const auto end = std::ranges::partition_point(blocks_, [this](std::span<std::byte> block) {
    return block.data() + block.size() <= segment_.data() + end_bytes_;
  });
  block_checksums_.resize(end - blocks_.begin());
  threads_.ParallelFor(block_checksums_.size() - first, [&](size_t i) {
    block_checksums_[first + i] = Checksum(blocks_[first + i]);
  });
}

// In one launch, for the blocks and the shards together.
absl::Status PartWriter::HashOnGpu() {
  std::vector<std::span<const std::byte>> ranges(blocks_.begin(), blocks_.end());
  ranges.insert(ranges.end(), whole_shards_.begin(), whole_shards_.end());
  RDMAD_ASSIGN_OR_RETURN(block_checksums_, place_.gpu->Checksum(ranges));
  if (!whole_shards_.empty()) {
    shard_checksums_->assign(block_checksums_.begin() + std::ssize(blocks_),
                             block_checksums_.end());
  }
  block_checksums_.resize(blocks_.size());
  return absl::OkStatus();
}

// An arranged part has no shard whole, so each is hashed where it came from.
absl::Status PartWriter::HashSources(absl::Span<const LocalShard> shards) {
  std::map<GpuStream, std::pair<std::vector<size_t>, std::vector<CopyOp>>> by_stream;
  shard_checksums_->assign(shards.size(), Checksum({}));
  for (size_t i = 0; i < shards.size(); ++i) {
    const LocalShard& shard = shards[i];
    if (shard.size_bytes() == 0) continue;
    if (shard.place.on_host || shard.place.gpu != place_.gpu) {
      shard_checksums_.reset();
      return absl::OkStatus();
    }
    auto& [indexes, ops] = by_stream[shard.place.stream];
    indexes.push_back(i);
    RDMAD_ASSIGN_OR_RETURN(ops.emplace_back(), shard.PlanCopyTo(segment_.data()));
  }
  for (const auto& [stream, batch] : by_stream) {
    const auto& [indexes, ops] = batch;
    RDMAD_ASSIGN_OR_RETURN(const auto checksums, place_.gpu->ChecksumSources(ops, stream));
    for (size_t i = 0; i < indexes.size(); ++i) (*shard_checksums_)[indexes[i]] = checksums[i];
  }
  return absl::OkStatus();
}

}  // namespace rdmad::push
