#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "daemon/engine/piece_table.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Where pieces can be read from.
struct PieceSource {
  enum class Kind : uint8_t {
    kHolder,  // The node that they were pushed on, or a node with replicas.
    kRelay,   // A node that has fetched them, or is fetching them.
    kStore,
  };

  Kind kind = Kind::kHolder;
  wire::Process node;             // For the store, the holder that it stands in for.
  std::map<int, uint64_t> parts;  // For a holder: the part that serves each rank.

  bool MayHave(const plan::Piece& piece) const {
    return kind != Kind::kHolder || parts.contains(piece.rank);
  }
};

PieceSource HolderSource(const FoundVersion& found, const wire::Process& holder,
                         const std::vector<engine::StagedPiece*>& pieces);

// Other members that have replicas of `pieces`, which must all be of one holder. Each rank is
// assigned at most one replica.
std::vector<PieceSource> ListReplicas(const FoundVersion& found, const catalog::Members& members,
                                      const std::vector<engine::StagedPiece*>& pieces);

}  // namespace rdmad::pull
