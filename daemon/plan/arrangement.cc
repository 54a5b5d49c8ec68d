#include "daemon/plan/arrangement.h"

#include <algorithm>
#include <utility>

#include "common/check.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::plan {
namespace {

// Elements that several readers want in different pieces are stored once for each piece. Such
// repeats may add at most `1 / kBytesPerRepeatedByte` to the part.
constexpr uint64_t kBytesPerRepeatedByte = 16;

// An arrangement may need 1/32 of the planning workspace, so that the 16 ranks of a large node need
// at most half.
constexpr uint64_t kSharesOfWorkspace = 32;

// Cuts that fragment the part into more boxes than this are not worth arranging for (BOUNDED).
size_t MostBoxes(const PartIndex& part) { return 65'536 + (64 * part.layout->shards.size()); }

// For dtypes smaller than a byte. If every box's rows start and end on byte boundaries, so do the
// rows of their intersections and remainders.
bool HasRowsOfWholeBytes(DType dtype, const Box& box) {
  const int64_t bits = DTypeBits(dtype);
  return bits % 8 == 0 || (box.dimensions() > 0 && box.offset.back() * bits % 8 == 0 &&
                           box.extent.back() * bits % 8 == 0);
}

// Returns how many of the pieces' bytes are padding or were covered already, or nothing if the
// pieces cannot be part of an arrangement.
std::optional<uint64_t> CoverPieces(const PartIndex& part, const std::vector<Piece>& pieces,
                                    Coverage& coverage) {
  uint64_t repeated_bytes = 0;
  for (const Piece& piece : pieces) {
    repeated_bytes += RoundUp(piece.size_bytes, kShardAlignmentBytes);
    for (const Cuts::Series& series : piece.cuts.series()) {
      for (const uint32_t shard : series.shards) {
        const DType dtype = part.layout->shards[shard].tensor.dtype;
        if (!HasRowsOfWholeBytes(dtype, series.box) || coverage.boxes_made() > MostBoxes(part)) {
          return std::nullopt;
        }
        repeated_bytes -= coverage.Cover(shard, series.box).elements * DTypeBits(dtype) / 8;
      }
    }
  }
  return repeated_bytes;
}

PieceList ListUnwanted(const PartIndex& part, const Coverage& coverage) {
  std::vector<Piece> pieces;
  for (uint32_t shard = 0; shard < part.layout->shards.size(); ++shard) {
    const DType dtype = part.layout->shards[shard].tensor.dtype;
    for (const Box& uncovered : coverage.Uncovered(shard)) {
      for (const Box& box : SplitBox(dtype, uncovered, kMaxPieceBytes)) {
        const uint64_t size = ByteCount(dtype, box);
        if (pieces.empty() || RoomIn(pieces.back(), size) == 0)
          pieces.push_back({.rank = part.rank});
        Piece& piece = pieces.back();
        piece.cuts.push_back({shard, box});
        piece.size_bytes = RoundUp(piece.size_bytes, kShardAlignmentBytes) + size;
      }
    }
  }
  for (Piece& piece : pieces) piece.id = IdOf(piece);
  return std::make_shared<const std::vector<Piece>>(std::move(pieces));
}

DocumentRef WriteDocument(const std::vector<Arrangement::Block>& blocks) {
  std::string bytes;  // Concatenated protobuf messages parse as one message.
  v1::Arrangement message;
  for (const Arrangement::Block& block : blocks) {
    v1::Arrangement::Block& entry = *message.add_blocks();
    for (const Cuts::Series& series : block.piece->cuts.series()) {
      v1::Arrangement::Series& written = *entry.add_series();
      WriteBox(series.box, *written.mutable_box());
      written.mutable_shards()->Add(series.shards.begin(), series.shards.end());
    }
    RDMAD_CHECK(message.AppendToString(&bytes));
    message.Clear();
  }
  return std::make_shared<Document>(std::move(bytes));
}

}  // namespace

ArrangementRef Arrangement::Make(PartIndexRef part, const std::vector<PieceList>& wanted,
                                 const Workspace& workspace) {
  const auto can_be_cut = [&](const PartLayout::Shard& shard) {
    return DTypeBits(shard.tensor.dtype) % 8 == 0 ||
           HasRowsOfWholeBytes(shard.tensor.dtype, shard.BoxFor(part->rank));
  };
  if (!std::ranges::all_of(part->layout->shards, can_be_cut)) return nullptr;

  const std::shared_ptr<Arrangement> made(new Arrangement(std::move(part)));
  const PartIndex& index = *made->part_;
  Coverage coverage(index);
  uint64_t spare_bytes = (index.size_bytes / kBytesPerRepeatedByte) +
                         (kShardAlignmentBytes * index.layout->shards.size());
  for (const PieceList& pieces : wanted) {
    Coverage::Checkpoint before = coverage.Save();
    const std::optional<uint64_t> repeated_bytes = CoverPieces(index, *pieces, coverage);
    if (repeated_bytes && *repeated_bytes <= spare_bytes) {
      spare_bytes -= *repeated_bytes;
      made->Append(pieces);
    } else {
      coverage.Restore(std::move(before));
    }
  }
  if (made->blocks_.empty()) return nullptr;
  made->Append(ListUnwanted(index, coverage));
  const uint64_t affordable_cuts =
      workspace.size_bytes() / kSharesOfWorkspace / kPlanningBytesPerCut;
  if (made->cuts_ > std::min<uint64_t>(MostBoxes(index), affordable_cuts)) return nullptr;
  made->document_ = WriteDocument(made->blocks_);
  return made;
}

void Arrangement::Append(PieceList pieces) {
  for (const Piece& piece : *lists_.emplace_back(std::move(pieces))) {
    blocks_by_piece_.emplace(piece.id, blocks_.size());
    blocks_.push_back({&piece, RoundUp(size_bytes_, kShardAlignmentBytes)});
    size_bytes_ = blocks_.back().offset_bytes + piece.size_bytes;
    cuts_ += piece.cuts.size();
  }
}

std::optional<size_t> Arrangement::Find(Fingerprint piece) const {
  const auto found = blocks_by_piece_.find(piece);
  return found == blocks_by_piece_.end() ? std::nullopt : std::optional(found->second);
}

std::span<const Arrangement::Tile> Arrangement::TilesOf(uint32_t shard) const {
  std::call_once(tiles_listed_, [this] { ListTiles(); });
  return tiles_[shard];
}

void Arrangement::ListTiles() const {
  Coverage& coverage = coverage_.emplace(*part_);
  tiles_.assign(part_->layout->shards.size(), {});
  for (auto [piece, offset_bytes] : blocks_) {
    for (const Cuts::Series& series : piece->cuts.series()) {
      for (const uint32_t shard : series.shards) {
        for (const Box& box : coverage.Cover(shard, series.box).covered) {
          tiles_[shard].push_back({&box, &series.box, offset_bytes});
        }
        offset_bytes += RoundUp(ByteCount(part_->layout->shards[shard].tensor.dtype, series.box),
                                kShardAlignmentBytes);
      }
    }
  }
}

}  // namespace rdmad::plan
