#include "daemon/parts/shard_bytes.h"

#include <algorithm>

#include "common/status.h"
#include "daemon/parts/gather.h"

namespace rdmad::parts {

absl::StatusOr<std::span<const std::byte>> ShardBytes::Read(uint32_t shard, uint64_t offset_bytes,
                                                            uint64_t size_bytes) {
  if (part_.arrangement == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(
        const Slice at_home,
        part_.buffer->ReadAtHome(part_.index->offsets_bytes[shard] + offset_bytes, size_bytes));
    return at_home.bytes();
  }
  for (result_.clear(); result_.size() < size_bytes;) {
    const uint64_t at = offset_bytes + result_.size();
    RDMAD_RETURN_IF_ERROR(Seek(shard, at));
    const auto rest = std::span(gathered_).subspan(at - gathered_from_);
    if (result_.empty() && rest.size() >= size_bytes) return rest.first(size_bytes);
    const auto taken = rest.first(std::min(rest.size(), size_bytes - result_.size()));
    result_.insert(result_.end(), taken.begin(), taken.end());
  }
  return result_;
}

absl::Status ShardBytes::Seek(uint32_t shard, uint64_t offset_bytes) {
  if (shard_ != shard || offset_bytes < gathered_from_) {
    const plan::PartLayout::Shard& held = part_.index->layout->shards[shard];
    boxes_ =
        plan::SplitBox(held.tensor.dtype, held.BoxFor(part_.index->rank), plan::kMaxPieceBytes);
    shard_ = shard;
    next_box_ = 0;
    gathered_from_ = 0;
    gathered_.clear();
  }
  while (offset_bytes >= gathered_from_ + gathered_.size()) {
    gathered_from_ += gathered_.size();
    const plan::Cuts cuts({{shard, boxes_.at(next_box_++)}});
    RDMAD_RETURN_IF_ERROR(ReadPiece(part_, cuts, gathered_).status());
  }
  return absl::OkStatus();
}

}  // namespace rdmad::parts
