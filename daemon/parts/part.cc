#include "daemon/parts/part.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "daemon/gpu/movement.h"

namespace rdmad::parts {
namespace {

constexpr absl::Duration kCheckLifetime = absl::Seconds(1);

size_t FindBlock(const Part& part, uint64_t offset_bytes) {
  if (part.arrangement == nullptr) return offset_bytes / kPartBlockBytes;
  const auto& blocks = part.arrangement->blocks();
  return std::ranges::upper_bound(blocks, offset_bytes, {},
                                  &plan::Arrangement::Block::offset_bytes) -
         blocks.begin() - 1;
}

absl::Status Check(const Part& part, const std::vector<size_t>& blocks) {
  std::vector<Slice> slices;
  slices.reserve(blocks.size());
  for (const size_t block : blocks) slices.push_back(BlockOf(part, block));
  RDMAD_ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, gpu::ChecksumsOf(slices));
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (checksums[i] == part.block_checksums[blocks[i]]) continue;
    return DataLoss("the snapshot of rank %d has changed in memory since it was pushed",
                    part.index->rank);
  }
  return absl::OkStatus();
}

}  // namespace

uint64_t SizeOf(const plan::PartIndex& index, const plan::Arrangement* arrangement) {
  return arrangement != nullptr ? arrangement->size_bytes() : index.size_bytes;
}

size_t CountBlocks(const plan::PartIndex& index, const plan::Arrangement* arrangement) {
  return arrangement != nullptr ? arrangement->blocks().size()
                                : CeilDiv(index.size_bytes, kPartBlockBytes);
}

Slice BlockOf(const Part& part, size_t block) {
  if (part.arrangement != nullptr) {
    const auto [piece, offset_bytes] = part.arrangement->blocks()[block];
    return {part.segment, offset_bytes, piece->size_bytes};
  }
  const uint64_t offset_bytes = block * kPartBlockBytes;
  return {part.segment, offset_bytes,
          std::min(kPartBlockBytes, part.index->size_bytes - offset_bytes)};
}

absl::Status CheckBlocks(const Part& part, std::span<const Slice> ranges, absl::Time now) {
  if (part.block_checksums.empty()) return absl::OkStatus();
  std::set<size_t> due;
  for (const Slice& range : ranges) {
    const size_t last = FindBlock(part, range.offset_bytes + range.size_bytes - 1);
    for (size_t block = FindBlock(part, range.offset_bytes); block <= last; ++block) {
      if (part.blocks_trusted_until[block] <= absl::ToUnixNanos(now)) due.insert(block);
    }
  }
  RDMAD_RETURN_IF_ERROR(Check(part, {due.begin(), due.end()}));
  for (const size_t block : due) {
    part.blocks_trusted_until[block] = absl::ToUnixNanos(now + kCheckLifetime);
  }
  return absl::OkStatus();
}

absl::Status CheckAllBlocks(const Part& part) {
  std::vector<size_t> all(part.block_checksums.size());
  std::iota(all.begin(), all.end(), 0);
  return Check(part, all);
}

}  // namespace rdmad::parts
