#include "daemon/planner/piece.h"

#include <algorithm>
#include <utility>

#include "common/status.h"

namespace rdmad {
namespace {

// The fewest rows of `row_bits` that make whole bytes.
int64_t RowsInWholeBytes(int64_t row_bits) {
  int64_t rows = 1;
  while (rows * row_bits % 8 != 0) rows *= 2;
  return rows;
}

void Split(DType dtype, const Box& box, size_t d, int64_t max_bits, std::vector<Box>& out) {
  const int64_t bits = box.Elements() * DTypeBits(dtype);
  if (bits <= max_bits) {
    out.push_back(box);
    return;
  }
  const int64_t row_bits = bits / box.extent[d];
  const int64_t granule = RowsInWholeBytes(row_bits);
  const int64_t most_rows = max_bits / row_bits / granule * granule;
  int64_t step = 1;
  if (most_rows > 0) {  // Equal steps, so that the last box is not a sliver.
    const uint64_t count = CeilDiv(box.extent[d], most_rows);
    step = static_cast<int64_t>(RoundUp(CeilDiv(box.extent[d], count), granule));
  }
  Box part = box;
  for (int64_t done = 0; done < box.extent[d]; done += step) {
    part.offset[d] = box.offset[d] + done;
    part.extent[d] = std::min(step, box.extent[d] - done);
    Split(dtype, part, d + 1, max_bits, out);
  }
}

}  // namespace

std::vector<Box> SplitBox(DType dtype, const Box& box, uint64_t max_bytes) {
  std::vector<Box> boxes;
  Split(dtype, box, 0, static_cast<int64_t>(max_bytes) * 8, boxes);
  return boxes;
}

absl::StatusOr<PieceLocation> LocatePiece(const PartIndex& part, std::span<const Cut> cuts) {
  if (cuts.empty() || cuts.size() > kMaxCutsInPiece) {
    return InvalidArgument("a piece has %d cuts, not 1 to %d", cuts.size(), kMaxCutsInPiece);
  }
  PieceLocation location;
  for (const Cut& cut : cuts) {
    if (cut.shard >= part.layout->shards.size()) return InvalidArgument("a piece names no shard");
    const PartLayout::Shard& shard = part.layout->shards[cut.shard];
    const Box held = shard.BoxFor(part.rank);
    if (!held.Contains(cut.box) || ByteCount(shard.tensor.dtype, cut.box) == 0) {
      return shard.tensor.Blame(InvalidArgument("a piece reaches outside %s", held.ToString()));
    }

    const uint64_t in_piece = RoundUp(location.size_bytes, kShardAlignmentBytes);
    std::optional<uint64_t> in_segment = ContiguousByteOffset(shard.tensor.dtype, held, cut.box);
    if (in_segment) *in_segment += part.offsets_bytes[cut.shard];
    if (in_piece == 0) {
      location.offset_bytes = in_segment;
    } else if (location.offset_bytes && in_segment != *location.offset_bytes + in_piece) {
      location.offset_bytes.reset();
    }
    location.size_bytes = in_piece + ByteCount(shard.tensor.dtype, cut.box);
    if (location.size_bytes > kMaxPieceBytes) return InvalidArgument("a piece is too large");
  }
  return location;
}

absl::StatusOr<std::vector<CopyOp>> PlanPack(const PartIndex& part, std::span<const Cut> cuts,
                                             std::byte* segment, std::byte* piece) {
  std::vector<CopyOp> ops;
  ops.reserve(cuts.size());
  for (const Cut& cut : cuts) {
    const PartLayout::Shard& shard = part.layout->shards[cut.shard];
    const Box held = shard.BoxFor(part.rank);
    RDMAD_ASSIGN_OR_RETURN(
        ops.emplace_back(),
        PlanCopy(shard.tensor.dtype, cut.box, {segment + part.offsets_bytes[cut.shard], held},
                 {piece, cut.box}));
    piece += RoundUp(ops.back().TotalBytes(), kShardAlignmentBytes);
  }
  return ops;
}

absl::Status PackPiece(const PartIndex& part, std::span<const Cut> cuts, std::byte* segment,
                       std::byte* piece) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<CopyOp> ops, PlanPack(part, cuts, segment, piece));
  for (const CopyOp& op : ops) {
    std::fill(piece, op.target, std::byte{0});
    RunCopy(op);
    piece = op.target + op.TotalBytes();
  }
  return absl::OkStatus();
}

}  // namespace rdmad
