#include "kernels/gpu/snapshot_plan.h"

#include <algorithm>
#include <ranges>

#include "kernels/checksum.h"

namespace rdmad::gpu {

SnapshotPlan::SnapshotPlan(absl::Span<const CopyOp> ops,
                           absl::Span<const std::span<const std::byte>> ranges) {
  copies_.reserve(ops.size());
  for (const CopyOp& op : ops) {
    if (op.TotalBytes() == 0) continue;
    copies_.push_back({&op});
    ends_.push_back(op.target + op.TotalBytes());
  }
  ChoosePhases(ranges);
  for (const PhasedCopy& copy : copies_) {
    first_blocks_.push_back(block_count_);
    block_count_ += CeilDiv(copy.phase_bytes + copy.op->TotalBytes(), kBlockBytes);
  }
  for (const std::span<const std::byte> range : ranges) {
    bool follows_read_back = false;
    for (std::span rest = range; !rest.empty();) {
      const uint64_t written_bytes = AddWritten(rest);
      rest = rest.subspan(written_bytes > 0 ? written_bytes : AddReadBack(rest, follows_read_back));
      follows_read_back = written_bytes == 0;
    }
    ranges_.push_back({range.size(), stretches_.size()});
  }
}

std::vector<uint64_t> SnapshotPlan::Combine(std::span<const uint64_t> block_hashes) const {
  std::vector<uint64_t> checksums;
  checksums.reserve(ranges_.size());
  std::vector<uint64_t> of_range;
  for (size_t next = 0; const auto [size_bytes, end_stretch] : ranges_) {
    for (of_range.clear(); next < end_stretch; ++next) {
      const auto hashes =
          block_hashes.subspan(stretches_[next].first_block, stretches_[next].block_count);
      of_range.insert(of_range.end(), hashes.begin(), hashes.end());
    }
    checksums.push_back(CombineBlockHashes(of_range, size_bytes));
  }
  return checksums;
}

// Returns the index of the first copy that ends after `address`.
size_t SnapshotPlan::FindCopy(const std::byte* address) const {
  return std::ranges::upper_bound(ends_, address) - ends_.begin();
}

// Visits the ranges backwards, so that the first range wins.
void SnapshotPlan::ChoosePhases(absl::Span<const std::span<const std::byte>> ranges) {
  for (const std::span<const std::byte> range : ranges | std::views::reverse) {
    for (size_t i = FindCopy(range.data()); i < copies_.size(); ++i) {
      const int64_t offset_bytes = copies_[i].op->target - range.data();
      if (offset_bytes >= std::ssize(range)) break;
      if (offset_bytes >= 0 && offset_bytes % kChunkBytes == 0) {
        copies_[i].phase_bytes = offset_bytes % kBlockBytes;
      }
    }
  }
}

// AddWritten and AddReadBack each plan the first blocks of `rest`, the remainder of a range, and
// return the bytes covered. AddWritten returns zero unless a copy's own hashes can be used.
uint64_t SnapshotPlan::AddWritten(std::span<const std::byte> rest) {
  const size_t index = FindCopy(rest.data());
  if (index == copies_.size() || rest.data() < copies_[index].op->target) return 0;
  const auto [op, phase_bytes] = copies_[index];
  const uint64_t offset_bytes = rest.data() - op->target;
  if ((phase_bytes + offset_bytes) % kBlockBytes != 0) return 0;

  // A short last block counts only if the copy and the range end together.
  const uint64_t left_bytes = op->TotalBytes() - offset_bytes;
  uint64_t size_bytes = std::min<uint64_t>(left_bytes, rest.size());
  if (left_bytes != rest.size()) size_bytes -= size_bytes % kBlockBytes;
  if (size_bytes == 0) return 0;
  stretches_.push_back({first_blocks_[index] + ((phase_bytes + offset_bytes) / kBlockBytes),
                        CeilDiv(size_bytes, kBlockBytes)});
  return size_bytes;
}

uint64_t SnapshotPlan::AddReadBack(std::span<const std::byte> rest, bool follows_read_back) {
  if (!follows_read_back) {
    read_back_.push_back({.source = rest.data()});
    stretches_.push_back({block_count_, 0});
  }
  const uint64_t size_bytes = std::min<uint64_t>(rest.size(), kBlockBytes);
  read_back_.back().run_bytes += size_bytes;
  ++stretches_.back().block_count;
  ++block_count_;
  return size_bytes;
}

}  // namespace rdmad::gpu
