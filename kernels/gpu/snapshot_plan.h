#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/copy.h"
#include "kernels/gpu/table_writer.h"

namespace rdmad::gpu {

// A plan for computing the checksums of memory ranges while copies write them.
//
// A checksum combines the hashes of 64 KiB blocks. Each copy's thread blocks are aligned with those
// blocks, so a block that lies within one copy is hashed as it is written. Only the other blocks
// are read back.
class SnapshotPlan {
 public:
  // The targets of `ops` must be dense, and in ascending order. Ranges may overlap: a copy is then
  // aligned with the first range in which it starts. `ops` must outlive the plan.
  SnapshotPlan(absl::Span<const CopyOp> ops, absl::Span<const std::span<const std::byte>> ranges);

  // The first launch, which copies and hashes.
  const std::vector<PhasedCopy>& copies() const { return copies_; }

  // The second launch, which only hashes.
  const std::vector<CopyOp>& read_back() const { return read_back_; }

  // Given the hash of each thread block of both launches, returns each range's checksum.
  std::vector<uint64_t> Combine(std::span<const uint64_t> block_hashes) const;

 private:
  // Consecutive thread blocks, counted over both launches.
  struct Stretch {
    uint64_t first_block;
    uint64_t block_count;
  };

  struct Range {
    uint64_t size_bytes;
    size_t end_stretch;
  };

  size_t FindCopy(const std::byte* address) const;
  void ChoosePhases(absl::Span<const std::span<const std::byte>> ranges);
  uint64_t AddWritten(std::span<const std::byte> rest);
  uint64_t AddReadBack(std::span<const std::byte> rest, bool follows_read_back);

  std::vector<PhasedCopy> copies_;
  std::vector<const std::byte*> ends_;  // The end of each copy's target.
  std::vector<uint64_t> first_blocks_;  // Each copy's first thread block.
  std::vector<CopyOp> read_back_;
  uint64_t block_count_ = 0;
  std::vector<Stretch> stretches_;
  std::vector<Range> ranges_;
};

}  // namespace rdmad::gpu
