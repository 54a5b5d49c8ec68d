#include "daemon/plan/piece_list.h"

#include <map>
#include <set>
#include <utility>

namespace rdmad::plan {

uint64_t SignatureOf(std::span<const Piece> pieces) {
  uint64_t sum = 0;
  for (const Piece& piece : pieces) sum += absl::Uint128Low64(piece.id);
  return sum;
}

DocumentRef WritePieceList(std::span<const Piece* const> pieces) {
  wire::PieceList list;
  for (const Piece* piece : pieces) WritePiece(*piece, *list.add_pieces());
  return std::make_shared<Document>(list.SerializeAsString());
}

std::vector<Piece> ReadPieceLists(const Manifest& manifest, const std::vector<DocumentRef>& lists) {
  std::vector<Piece> pieces;
  std::set<Fingerprint> seen;
  std::map<int, PartIndex> parts;
  for (const DocumentRef& document : lists) {
    wire::PieceList list;
    if (!list.ParseFromString(document->bytes)) continue;
    for (const wire::Piece& entry : list.pieces()) {
      if (std::cmp_greater_equal(entry.rank(), manifest.world_size())) continue;
      const int rank = static_cast<int>(entry.rank());
      const PartIndex& part = parts.try_emplace(rank, manifest.layout(rank), rank).first->second;
      Piece piece = {.rank = rank, .cuts = Cuts::Read(entry)};
      const absl::StatusOr<PieceLocation> location = LocatePiece(part, piece.cuts);
      if (!location.ok()) continue;
      piece.size_bytes = location->size_bytes;
      piece.id = IdOf(piece);
      if (seen.insert(piece.id).second) pieces.push_back(std::move(piece));
    }
  }
  return pieces;
}

}  // namespace rdmad::plan
