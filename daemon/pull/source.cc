#include "daemon/pull/source.h"

#include <algorithm>

#include "daemon/plan/replan.h"

namespace rdmad::pull {

PieceSource HolderSource(const FoundVersion& found, const wire::Process& holder,
                         const std::vector<engine::StagedPiece*>& pieces) {
  PieceSource source = {.node = holder};
  for (const engine::StagedPiece* staged : pieces) {
    source.parts[staged->piece->rank] = found.version.parts(staged->piece->rank).id();
  }
  return source;
}

std::vector<PieceSource> ListReplicas(const FoundVersion& found, const catalog::Members& members,
                                      const std::vector<engine::StagedPiece*>& pieces) {
  if (found.manifest->replicated().empty()) return {};
  std::map<int, std::vector<const plan::Piece*>> by_rank;
  for (const engine::StagedPiece* staged : pieces)
    by_rank[staged->piece->rank].push_back(staged->piece);

  std::map<std::string, PieceSource> by_node;
  for (const auto& [rank, of_rank] : by_rank) {
    for (int other = 0; other < found.version.parts_size(); ++other) {
      const wire::Process& holder = found.HolderOf(other);
      const auto is_there = [&](const plan::Piece* piece) {
        return plan::IsReplicaFor(*found.manifest, *piece, other);
      };
      if (holder.node() == found.HolderOf(rank).node() || members.Find(holder) == nullptr ||
          !std::ranges::all_of(of_rank, is_there)) {
        continue;
      }
      by_node.try_emplace(holder.node(), PieceSource{.node = holder}).first->second.parts[rank] =
          found.version.parts(other).id();
      break;
    }
  }
  std::vector<PieceSource> sources;
  sources.reserve(by_node.size());
  for (auto& [node, source] : by_node) sources.push_back(std::move(source));
  return sources;
}

}  // namespace rdmad::pull
