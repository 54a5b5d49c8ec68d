#include "kernels/gpu/workspace.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/status.h"
#include "kernels/checksum.h"
#include "kernels/gpu/table_writer.h"

namespace rdmad::gpu {
namespace {

// So one launch takes about 26,000 copies, and hashes 16 GiB.
constexpr uint64_t kTableBytes = 2 * kMiB;
constexpr uint64_t kMostHashes = 256 * kKiB;
constexpr uint64_t kMostBlocks = INT32_MAX;

constexpr uint64_t kBufferBytes = 4 * kMiB;
constexpr size_t kMostOpsInBuffer = 4096;

uint64_t AddressOf(const std::shared_ptr<std::byte>& memory) {
  return reinterpret_cast<uintptr_t>(memory.get());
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
  if (checksums == nullptr) return absl::OkStatus();
  std::span<const uint64_t> rest = block_hashes;
  for (const CopyOp& op : ops) {
    const uint64_t blocks = CeilDiv(op.TotalBytes(), kBlockBytes);
    checksums->push_back(CombineBlockHashes(rest.first(blocks), op.TotalBytes()));
    rest = rest.subspan(blocks);
  }
  return absl::OkStatus();
}

absl::Status Workspace::Quantise(absl::Span<const Fp8Op> ops, GpuStream stream,
                                 std::vector<uint32_t>& largest) {
  std::vector<uint64_t> by_block;
  RDMAD_RETURN_IF_ERROR(Finish(Start(ops, Output::kExact, stream, &by_block), stream));
  auto next = by_block.begin();
  for (const Fp8Op& op : ops) {
    uint64_t most = 0;
    for (int64_t i = op.BlockRows() * op.BlockColumns(); i > 0; --i) most = std::max(most, *next++);
    largest.push_back(static_cast<uint32_t>(most));
  }
  return absl::OkStatus();
}

template <typename Op>
absl::Status Workspace::Start(absl::Span<const Op> ops, Output output, GpuStream stream,
                              std::vector<uint64_t>* block_hashes) {
  while (!ops.empty()) {
    const WrittenTable table = WriteTable(ops, {table_draft_.get(), kTableBytes});
    RDMAD_RETURN_IF_ERROR(
        context_.StartCopy(table_.get(), table_draft_.get(), table.size_bytes, stream));
    Launch launch = {.table = AddressOf(table_),
                     .hashes = block_hashes == nullptr ? 0 : AddressOf(hashes_),
                     .entry_count = table.entry_count,
                     .output = output};
    while (launch.first_block < table.block_count) {
      const uint64_t blocks = std::min(table.block_count - launch.first_block,
                                       block_hashes == nullptr ? kMostBlocks : kMostHashes);
      RDMAD_RETURN_IF_ERROR(
          context_.StartKernel(table.kernel, launch, static_cast<uint32_t>(blocks), stream));
      launch.first_block += blocks;
      if (block_hashes == nullptr) continue;
      RDMAD_RETURN_IF_ERROR(context_.Wait(stream));
      const auto* hashes = reinterpret_cast<const uint64_t*>(hashes_.get());
      block_hashes->insert(block_hashes->end(), hashes, hashes + blocks);
    }
    ops.remove_prefix(table.entry_count);
    if (!ops.empty()) RDMAD_RETURN_IF_ERROR(context_.Wait(stream));  // For the draft to be free.
  }
  return absl::OkStatus();
}

// Work that was queued before an error still uses the caller's memory (PINNED).
absl::Status Workspace::Finish(absl::Status started, GpuStream stream) {
  started.Update(context_.Wait(stream));
  return started;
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
