#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/plan/manifest.h"
#include "daemon/plan/piece.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::plan {

// Pieces as peers tell each other of them.

// Equal for equal pieces, in any order.
uint64_t SignatureOf(std::span<const Piece> pieces);

// A wire::PieceList.
DocumentRef WritePieceList(std::span<const Piece* const> pieces);

// Each piece once. What is not a piece of that manifest is left out (ALONE).
std::vector<Piece> ReadPieceLists(const Manifest& manifest, const std::vector<DocumentRef>& lists);

}  // namespace rdmad::plan
