#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/plan/manifest.h"
#include "daemon/plan/piece.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::plan {

// Lists of pieces, as peers exchange them.

// Equal for equal pieces, in any order.
uint64_t SignatureOf(std::span<const Piece> pieces);

// A wire::PieceList.
DocumentRef WritePieceList(std::span<const Piece* const> pieces);

// Returns each listed piece once. Entries that are not valid for `manifest` are skipped (ALONE).
std::vector<Piece> ReadPieceLists(const Manifest& manifest, const std::vector<DocumentRef>& lists);

}  // namespace rdmad::plan
