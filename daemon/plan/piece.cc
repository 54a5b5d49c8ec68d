#include "daemon/plan/piece.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "common/status.h"

namespace rdmad::plan {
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

Fingerprint IdOf(const Piece& piece) {
  constexpr uint32_t kNewBox = UINT32_MAX;  // No shard has this index.
  std::string bytes;
  const auto add = [&bytes](const auto& numbers) {
    bytes.append(reinterpret_cast<const char*>(numbers.data()),
                 numbers.size() * sizeof(numbers[0]));
  };
  add(std::array{piece.rank});
  const Box* last = nullptr;
  for (const Cuts::Series& series : piece.cuts.series()) {
    if (last == nullptr || *last != series.box) {
      last = &series.box;
      add(std::array{kNewBox, static_cast<uint32_t>(last->dimensions())});
      add(last->offset);
      add(last->extent);
    }
    add(series.shards);
  }
  return FingerprintOf(bytes);
}

void WritePiece(const Piece& piece, wire::Piece& message) {
  message.set_rank(static_cast<uint32_t>(piece.rank));
  piece.cuts.Write(message);
}

uint32_t RoomIn(const Piece& piece, uint64_t cut_bytes) {
  const uint64_t free_bytes = kMaxPieceBytes - RoundUp(piece.size_bytes, kShardAlignmentBytes);
  return static_cast<uint32_t>(std::min<uint64_t>(
      kMaxCutsInPiece - piece.cuts.size(), free_bytes / RoundUp(cut_bytes, kShardAlignmentBytes)));
}

std::vector<Box> SplitBox(DType dtype, const Box& box, uint64_t max_bytes) {
  std::vector<Box> boxes;
  Split(dtype, box, 0, static_cast<int64_t>(max_bytes) * 8, boxes);
  return boxes;
}

absl::StatusOr<PieceLocation> LocatePiece(const PartIndex& part, const Cuts& cuts) {
  if (cuts.empty() || cuts.size() > kMaxCutsInPiece) {
    return InvalidArgument("a piece has %d cuts, not 1 to %d", cuts.size(), kMaxCutsInPiece);
  }
  const std::vector<PartLayout::Shard>& shards = part.layout->shards;
  PieceLocation location;
  for (const Cuts::Series& series : cuts.series()) {
    const PartLayout::Shard* checked = nullptr;
    uint64_t size = 0;
    std::optional<uint64_t> in_shard;
    for (const uint32_t index : series.shards) {
      if (index >= shards.size()) return InvalidArgument("a piece names no shard");
      if (checked == nullptr || !checked->IsCutLike(shards[index])) {
        checked = &shards[index];
        const DType dtype = checked->tensor.dtype;
        const Box held = checked->BoxFor(part.rank);
        size = held.Contains(series.box) ? ByteCount(dtype, series.box) : 0;
        if (size == 0) {
          return checked->tensor.Blame(
              InvalidArgument("a piece reaches outside %s", held.ToString()));
        }
        in_shard = ContiguousByteOffset(dtype, held, series.box);
      }

      const uint64_t in_piece = RoundUp(location.size_bytes, kShardAlignmentBytes);
      if (in_shard && in_piece == 0) {
        location.offset_bytes = part.offsets_bytes[index] + *in_shard;
      } else if (location.offset_bytes && (!in_shard || part.offsets_bytes[index] + *in_shard !=
                                                            *location.offset_bytes + in_piece)) {
        location.offset_bytes.reset();
      }
      location.size_bytes = in_piece + size;
      if (location.size_bytes > kMaxPieceBytes) return InvalidArgument("a piece is too large");
    }
  }
  return location;
}

}  // namespace rdmad::plan
