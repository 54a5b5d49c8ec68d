#include "daemon/plan/packing.h"

#include <algorithm>

#include "common/status.h"

namespace rdmad::plan {

absl::StatusOr<std::vector<CopyOp>> PlanPack(const PartIndex& part, const Arrangement* arrangement,
                                             const Cuts& cuts, std::byte* segment,
                                             std::byte* piece) {
  std::vector<CopyOp> ops;
  ops.reserve(cuts.size());
  for (const Cut& cut : cuts) {
    const PartLayout::Shard& shard = part.layout->shards[cut.shard];
    const Box held = shard.BoxFor(part.rank);
    const Arrangement::Tile whole = {&held, &held, part.offsets_bytes[cut.shard]};
    for (const Arrangement::Tile& tile :
         arrangement != nullptr ? arrangement->TilesOf(cut.shard) : std::span(&whole, 1)) {
      const std::optional<Box> common = Intersect(*tile.box, cut.box);
      if (!common) continue;
      RDMAD_ASSIGN_OR_RETURN(
          ops.emplace_back(),
          PlanCopy(shard.tensor.dtype, *common, {segment + tile.offset_bytes, *tile.stored},
                   {piece, cut.box}));
    }
    piece += RoundUp(ByteCount(shard.tensor.dtype, cut.box), kShardAlignmentBytes);
  }
  return ops;
}

absl::Status PackPiece(const PartIndex& part, const Arrangement* arrangement, const Cuts& cuts,
                       std::byte* segment, std::byte* piece) {
  RDMAD_ASSIGN_OR_RETURN(const auto ops, PlanPack(part, arrangement, cuts, segment, piece));
  for (const CopyOp& op : ops) RunCopy(op);
  for (uint64_t end = 0; const Cut& cut : cuts) {
    const uint64_t start = RoundUp(end, kShardAlignmentBytes);
    std::fill(piece + end, piece + start, std::byte{0});
    end = start + ByteCount(part.layout->shards[cut.shard].tensor.dtype, cut.box);
  }
  return absl::OkStatus();
}

}  // namespace rdmad::plan
