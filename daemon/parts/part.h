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

// One rank's sealed snapshot. Nothing writes to it again (FROZEN). It is divided into *blocks*,
// each with a checksum. With an arrangement, the blocks are the arrangement's. Otherwise the shards
// are whole and in order, and each kPartBlockBytes is a block.
struct Part {
  uint64_t id = 0;
  ModelKey model;
  uint64_t version = 0;
  plan::PartIndexRef index;
  plan::ArrangementRef arrangement;  // May be null.
  memory::BufferRef buffer;
  plan::DocumentRef metadata;  // May be null. Held so that peers can download it.
  std::shared_ptr<Demand> demand;

  // Each is empty unless the client computed those checksums as it copied.
  std::vector<uint64_t> shard_checksums;
  std::vector<uint64_t> block_checksums;

  // Caches that fill as the part is served.
  mutable std::vector<std::atomic<int64_t>> blocks_trusted_until =  // In Unix nanoseconds.
      std::vector<std::atomic<int64_t>>(block_checksums.size());
  std::unique_ptr<ChecksumMemo> memo = std::make_unique<ChecksumMemo>();
};

using PartRef = std::shared_ptr<const Part>;

// In SizeOf, CountBlocks and FindSeam, `arrangement` may be null.
uint64_t SizeOf(const plan::PartIndex& index, const plan::Arrangement* arrangement);
size_t CountBlocks(const plan::PartIndex& index, const plan::Arrangement* arrangement);

// Where to split a part between a GPU and the host: the largest offset, up to `most_bytes`, that is
// a boundary between blocks of the arrangement, or else between shards. So no copy straddles the
// split.
uint64_t FindSeam(const plan::PartIndex& index, const plan::Arrangement* arrangement,
                  uint64_t most_bytes);

struct Range {
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

Range BlockOf(const Part& part, size_t block);

// Returns the blocks that `ranges` touch and that need checking. Before hashing a part's bytes
// anew, check these blocks against the client's checksums, so that the new checksum cannot vouch
// for damaged bytes (CHECKED). Readers of different columns of a block come together, so a block
// that passed in the last second is left out.
std::vector<size_t> ListUncheckedBlocks(const Part& part, std::span<const Range> ranges,
                                        absl::Time now);

// Compares `checksums` with the client's for `blocks`. Returns DATA_LOSS if any differs.
absl::Status CompareBlocks(const Part& part, std::span<const size_t> blocks,
                           std::span<const uint64_t> checksums, absl::Time now);
// Hashes the blocks in the part's home, and compares them as CompareBlocks does. Blocks.
absl::Status CheckBlocks(const Part& part, const std::vector<size_t>& blocks, absl::Time now);
absl::Status CheckAllBlocks(const Part& part);

}  // namespace rdmad::parts
