#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "daemon/base/model_key.h"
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
  SegmentRef segment;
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

// For these two, `arrangement` may be null.
uint64_t SizeOf(const plan::PartIndex& index, const plan::Arrangement* arrangement);
size_t CountBlocks(const plan::PartIndex& index, const plan::Arrangement* arrangement);

Slice BlockOf(const Part& part, size_t block);

// Whatever takes a new checksum of a part's bytes first checks them against the client's, so that
// it does not bless damage (CHECKED). These block, and give DATA_LOSS if a block differs.
//
// The first checks those that `ranges` of the part lie in. Readers that take different columns of
// a block come together, so a check made in the last second counts.
absl::Status CheckBlocks(const Part& part, std::span<const Slice> ranges, absl::Time now);
absl::Status CheckAllBlocks(const Part& part);

}  // namespace rdmad::parts
