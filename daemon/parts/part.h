#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "daemon/base/model_key.h"
#include "daemon/memory/buffer.h"
#include "daemon/parts/checksum_memo.h"
#include "daemon/parts/demand.h"
#include "daemon/plan/arrangement.h"
#include "transports/segment.h"

namespace rdmad::parts {

// One rank's sealed snapshot. Nothing writes to it again (FROZEN). It is a series of blocks: those
// of its arrangement, or else, with its shards whole and in order, each kPartBlockBytes of them.
struct Part {
  uint64_t id = 0;
  ModelKey model;
  uint64_t version = 0;
  plan::PartIndexRef index;
  plan::ArrangementRef arrangement;  // May be null.
  memory::BufferRef buffer;
  plan::DocumentRef metadata;  // May be null. Held so that peers can download it.
  std::shared_ptr<Demand> demand;

  // Each is empty unless the client took them as it copied.
  std::vector<uint64_t> shard_checksums;
  std::vector<uint64_t> block_checksums;

  // What serving it has found out.
  mutable std::vector<std::atomic<int64_t>> blocks_trusted_until =  // In Unix nanoseconds.
      std::vector<std::atomic<int64_t>>(block_checksums.size());
  std::unique_ptr<ChecksumMemo> memo = std::make_unique<ChecksumMemo>();
};

using PartRef = std::shared_ptr<const Part>;

// For these three, `arrangement` may be null.
uint64_t SizeOf(const plan::PartIndex& index, const plan::Arrangement* arrangement);
size_t CountBlocks(const plan::PartIndex& index, const plan::Arrangement* arrangement);

// The most of a part, up to `most_bytes`, that may be on a GPU while the rest is not. It ends where
// a block of the arrangement does, or else a shard, so that no copy has a side in both places.
uint64_t FindSeam(const plan::PartIndex& index, const plan::Arrangement* arrangement,
                  uint64_t most_bytes);

struct Range {
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

Range BlockOf(const Part& part, size_t block);

// Whatever takes a new checksum of a part's bytes first checks the blocks that they lie in against
// the client's, so that it does not bless damage (CHECKED). Readers that take different columns of
// a block come together, so a check made in the last second counts.
std::vector<size_t> ListUncheckedBlocks(const Part& part, std::span<const Range> ranges,
                                        absl::Time now);

// These give DATA_LOSS if a block differs. The last two block, and hash the part's home.
absl::Status CompareBlocks(const Part& part, std::span<const size_t> blocks,
                           std::span<const uint64_t> checksums, absl::Time now);
absl::Status CheckBlocks(const Part& part, const std::vector<size_t>& blocks, absl::Time now);
absl::Status CheckAllBlocks(const Part& part);

}  // namespace rdmad::parts
