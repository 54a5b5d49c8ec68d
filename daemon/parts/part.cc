#include "daemon/parts/part.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "daemon/gpu/movement.h"

namespace rdmad::parts {
namespace {

// How long a block's check counts. Readers of different columns of a block come within this time,
// and so share one check.
constexpr absl::Duration kCheckLifetime = absl::Seconds(1);

size_t FindBlock(const plan::Arrangement& arrangement, uint64_t offset_bytes) {
  const auto& blocks = arrangement.blocks();
  return std::ranges::upper_bound(blocks, offset_bytes, {},
                                  &plan::Arrangement::Block::offset_bytes) -
         blocks.begin() - 1;
}

}  // namespace

uint64_t SizeOf(const plan::PartIndex& index, const plan::Arrangement* arrangement) {
  return arrangement != nullptr ? arrangement->size_bytes() : index.size_bytes;
}

size_t CountBlocks(const plan::PartIndex& index, const plan::Arrangement* arrangement) {
  return arrangement != nullptr ? arrangement->blocks().size()
                                : CeilDiv(index.size_bytes, kPartBlockBytes);
}

uint64_t FindSeam(const plan::PartIndex& index, const plan::Arrangement* arrangement,
                  uint64_t most_bytes) {
  if (const uint64_t size = SizeOf(index, arrangement); size <= most_bytes) return size;
  if (arrangement == nullptr) {
    return *std::prev(std::ranges::upper_bound(index.offsets_bytes, most_bytes));
  }
  return arrangement->blocks()[FindBlock(*arrangement, most_bytes)].offset_bytes;
}

Range BlockOf(const Part& part, size_t block) {
  if (part.arrangement != nullptr) {
    const auto [piece, offset_bytes] = part.arrangement->blocks()[block];
    return {offset_bytes, piece->size_bytes};
  }
  const uint64_t offset_bytes = block * kPartBlockBytes;
  return {offset_bytes, std::min(kPartBlockBytes, part.index->size_bytes - offset_bytes)};
}

std::vector<size_t> ListUncheckedBlocks(const Part& part, std::span<const Range> ranges,
                                        absl::Time now) {
  const auto block_at = [&](uint64_t offset_bytes) {
    return part.arrangement == nullptr ? offset_bytes / kPartBlockBytes
                                       : FindBlock(*part.arrangement, offset_bytes);
  };
  std::set<size_t> due;
  for (const Range& range : ranges) {
    const size_t last = block_at(range.offset_bytes + range.size_bytes - 1);
    for (size_t block = block_at(range.offset_bytes); block <= last; ++block) {
      if (part.blocks_trusted_until[block] <= absl::ToUnixNanos(now)) due.insert(block);
    }
  }
  return {due.begin(), due.end()};
}

absl::Status CompareBlocks(const Part& part, std::span<const size_t> blocks,
                           std::span<const uint64_t> checksums, absl::Time now) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (checksums[i] != part.block_checksums[blocks[i]]) {
      return DataLoss("the snapshot of rank %d has changed in memory since it was pushed",
                      part.index->rank);
    }
    part.blocks_trusted_until[blocks[i]] = absl::ToUnixNanos(now + kCheckLifetime);
  }
  return absl::OkStatus();
}

absl::Status CheckBlocks(const Part& part, const std::vector<size_t>& blocks, absl::Time now) {
  std::vector<Slice> slices;
  slices.reserve(blocks.size());
  for (const size_t block : blocks) {
    const auto [offset_bytes, size_bytes] = BlockOf(part, block);
    RDMAD_ASSIGN_OR_RETURN(slices.emplace_back(),
                           part.buffer->ReadAtHome(offset_bytes, size_bytes));
  }
  return CompareBlocks(part, blocks, gpu::ChecksumsOf(slices), now);
}

absl::Status CheckAllBlocks(const Part& part) {
  std::vector<size_t> all(part.block_checksums.size());
  std::iota(all.begin(), all.end(), 0);
  return CheckBlocks(part, all, absl::InfinitePast());  // The result is not cached.
}

}  // namespace rdmad::parts
