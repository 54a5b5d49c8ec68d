#include "kernels/gpu/workspace.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/status.h"
#include "kernels/checksum.h"
#include "kernels/gpu/table_writer.h"

namespace rdmad::gpu {
namespace {

// With these sizes, one launch can take about 26,000 copies, and hash 16 GiB.
constexpr uint64_t kTableBytes = 2 * kMiB;
constexpr uint64_t kMostHashes = 256 * kKiB;
constexpr uint64_t kMostBlocks = INT32_MAX;

// The size of each of two pinned bounce buffers. The CPU works on one while the GPU uses the other.
constexpr uint64_t kBufferBytes = 4 * kMiB;
constexpr size_t kMostOpsInBuffer = 4096;

uint64_t AddressOf(const std::shared_ptr<std::byte>& memory) {
  return reinterpret_cast<uintptr_t>(memory.get());
}

std::vector<uint64_t> CombineByOp(absl::Span<const CopyOp> ops,
                                  std::span<const uint64_t> block_hashes) {
  std::vector<uint64_t> checksums;
  checksums.reserve(ops.size());
  for (const CopyOp& op : ops) {
    const uint64_t blocks = CeilDiv(op.TotalBytes(), kBlockBytes);
    checksums.push_back(CombineBlockHashes(block_hashes.first(blocks), op.TotalBytes()));
    block_hashes = block_hashes.subspan(blocks);
  }
  return checksums;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Workspace>> Workspace::Make(GpuContext& context) {
  using enum GpuContext::Scratch;
  std::unique_ptr<Workspace> made(new Workspace(context));
  RDMAD_ASSIGN_OR_RETURN(made->stream_, context.NewStream());
  RDMAD_ASSIGN_OR_RETURN(made->table_, context.AllocateScratch(kTableBytes, kOnDevice));
  RDMAD_ASSIGN_OR_RETURN(made->table_draft_, context.AllocateScratch(kTableBytes, kPinnedOnHost));
  RDMAD_ASSIGN_OR_RETURN(made->hashes_,
                         context.AllocateScratch(kMostHashes * sizeof(uint64_t), kPinnedOnHost));
  RDMAD_ASSIGN_OR_RETURN(made->buffers_, context.AllocateScratch(2 * kBufferBytes, kPinnedOnHost));
  return made;
}

absl::Status Workspace::Run(absl::Span<const CopyOp> ops, Output output, GpuStream stream,
                            std::vector<uint64_t>* checksums) {
  std::vector<uint64_t> block_hashes;
  RDMAD_RETURN_IF_ERROR(
      Finish(Start(ops, output, stream, checksums == nullptr ? nullptr : &block_hashes), stream));
  if (checksums != nullptr) *checksums = CombineByOp(ops, block_hashes);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> Workspace::Run(const SnapshotPlan& plan, GpuStream stream) {
  std::vector<uint64_t> block_hashes;
  const auto start = [&]() -> absl::Status {
    RDMAD_RETURN_IF_ERROR(Start<PhasedCopy>(plan.copies(), Output::kPadded, stream, &block_hashes));
    return Start<CopyOp>(plan.read_back(), Output::kNone, stream, &block_hashes);
  };
  RDMAD_RETURN_IF_ERROR(Finish(start(), stream));
  return plan.Combine(block_hashes);
}

absl::StatusOr<Batch::Results> Workspace::Run(const Batch& batch, GpuStream stream) {
  std::vector<CopyOp> hashed;
  hashed.reserve(batch.hashed.size());
  for (const auto& range : batch.hashed) {
    hashed.push_back({.source = range.data(), .run_bytes = range.size()});
  }
  std::vector<uint64_t> delta_sizes;
  std::vector<uint64_t> block_hashes;
  const auto start = [&]() -> absl::Status {
    for (const auto& [source, target] : batch.byte_copies) {
      RDMAD_RETURN_IF_ERROR(context_.StartCopy(target, source.data(), source.size(), stream));
    }
    RDMAD_RETURN_IF_ERROR(Start<CopyOp>(batch.copies, Output::kExact, stream));
    RDMAD_RETURN_IF_ERROR(Start<PatchOp>(batch.patches, Output::kExact, stream));
    RDMAD_RETURN_IF_ERROR(Start<EncodeOp>(batch.encodings, Output::kExact, stream, &delta_sizes));
    return Start<CopyOp>(hashed, Output::kNone, stream, &block_hashes);
  };
  RDMAD_RETURN_IF_ERROR(Finish(start(), stream));

  return Batch::Results{std::move(delta_sizes), CombineByOp(hashed, block_hashes)};
}

absl::Status Workspace::Quantise(absl::Span<const Fp8Op> ops, GpuStream stream,
                                 std::vector<uint32_t>& largest) {
  std::vector<uint64_t> by_block;
  RDMAD_RETURN_IF_ERROR(Finish(Start(ops, Output::kExact, stream, &by_block), stream));
  auto next = by_block.begin();
  for (const Fp8Op& op : ops) {
    uint32_t& most = largest.emplace_back();
    for (int64_t row = 0; row < op.BlockRows(); ++row) {
      for (int64_t column = 0; column < op.BlockColumns(); ++column) {
        const auto found = static_cast<uint32_t>(*next++);
        if (op.maxima != nullptr) op.maxima[(row * op.blocks_stride) + column] = found;
        most = std::max(most, found);
      }
    }
  }
  return absl::OkStatus();
}

template <typename Op>
absl::Status Workspace::Start(absl::Span<const Op> ops, Output output, GpuStream stream,
                              std::vector<uint64_t>* results) {
  while (!ops.empty()) {
    if (kTableBytes - table_bytes_ < kLeastTableRoomBytes) {
      RDMAD_RETURN_IF_ERROR(Finish(absl::OkStatus(), stream));
    }
    std::byte* const draft = table_draft_.get() + table_bytes_;
    const WrittenTable table = WriteTable(ops, {draft, kTableBytes - table_bytes_});
    RDMAD_RETURN_IF_ERROR(
        context_.StartCopy(table_.get() + table_bytes_, draft, table.size_bytes, stream));
    Launch launch = {.table = AddressOf(table_) + table_bytes_,
                     .entry_count = table.entry_count,
                     .output = output};
    table_bytes_ += RoundUp(table.size_bytes, kChunkBytes);
    while (launch.first_block < table.block_count) {
      uint64_t blocks = std::min(table.block_count - launch.first_block, kMostBlocks);
      if (results != nullptr) {
        if (hash_count_ == kMostHashes) RDMAD_RETURN_IF_ERROR(Wait(stream));
        blocks = std::min(blocks, kMostHashes - hash_count_);
        launch.hashes = AddressOf(hashes_) + (hash_count_ * sizeof(uint64_t));
        hash_count_ += blocks;
        awaited_.emplace_back(results, blocks);
      }
      RDMAD_RETURN_IF_ERROR(
          context_.StartKernel(table.kernel, launch, static_cast<uint32_t>(blocks), stream));
      launch.first_block += blocks;
    }
    ops.remove_prefix(table.entry_count);
  }
  return absl::OkStatus();
}

// Waits even after an error, because work queued before it still uses the caller's memory (PINNED).
absl::Status Workspace::Finish(absl::Status started, GpuStream stream) {
  started.Update(Wait(stream));
  table_bytes_ = 0;
  return started;
}

absl::Status Workspace::Wait(GpuStream stream) {
  absl::Status waited = context_.Wait(stream);
  const auto* next = reinterpret_cast<const uint64_t*>(hashes_.get());
  for (const auto& [results, count] : std::exchange(awaited_, {})) {
    results->insert(results->end(), next, next + count);
    next += count;
  }
  hash_count_ = 0;
  return waited;
}

std::vector<Workspace::Load> Workspace::PlanLoads(absl::Span<const CopyOp> ops) const {
  std::vector<Load> loads;
  uint64_t used_bytes = kBufferBytes;
  for (const CopyOp& whole : ops) {
    for (const CopyOp& op : SplitCopy(whole, kBufferBytes)) {
      if (op.TotalBytes() > kBufferBytes - used_bytes ||
          loads.back().in.size() == kMostOpsInBuffer) {
        loads.emplace_back();
        used_bytes = 0;
      }
      std::byte* buffer = buffers_.get() + (loads.size() % 2 * kBufferBytes);
      auto [in, out] = CopyThrough(op, buffer + used_bytes);
      loads.back().in.push_back(std::move(in));
      loads.back().out.push_back(std::move(out));
      used_bytes += RoundUp(op.TotalBytes(), kChunkBytes);
    }
  }
  return loads;
}

absl::Status Workspace::Upload(absl::Span<const CopyOp> ops, GpuStream stream,
                               ThreadPool& threads) {
  absl::Status status;
  for (const Load& load : PlanLoads(ops)) {
    RunCopies(load.in, threads);
    RDMAD_RETURN_IF_ERROR(Finish(status, stream));
    status = Start<CopyOp>(load.out, Output::kExact, stream);
  }
  return Finish(status, stream);
}

absl::Status Workspace::Download(absl::Span<const CopyOp> ops, GpuStream stream,
                                 ThreadPool& threads) {
  absl::Span<const CopyOp> arrived;
  const std::vector<Load> loads = PlanLoads(ops);
  for (const Load& load : loads) {
    const absl::Status started = Start<CopyOp>(load.in, Output::kPadded, stream);
    RunCopies(std::exchange(arrived, load.out), threads);
    RDMAD_RETURN_IF_ERROR(Finish(started, stream));
  }
  RunCopies(arrived, threads);
  return absl::OkStatus();
}

}  // namespace rdmad::gpu
