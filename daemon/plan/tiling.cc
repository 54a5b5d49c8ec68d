#include "daemon/plan/tiling.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "daemon/plan/tile_index.h"

namespace rdmad::plan {
namespace {

Tiling MergeReplicas(std::vector<Placement> placements) {
  std::erase_if(placements, [](const Placement& placed) { return placed.box.Elements() == 0; });
  std::ranges::sort(placements, [](const Placement& a, const Placement& b) {
    if (a.box != b.box) return a.box < b.box;
    return std::tie(a.source.rank, a.source.entry) < std::tie(b.source.rank, b.source.entry);
  });
  Tiling tiles;
  tiles.reserve(placements.size());
  for (auto first = placements.begin(); first != placements.end();) {
    const auto last = std::find_if(first, placements.end(),
                                   [&](const Placement& other) { return other.box != first->box; });
    // The ranks' values of a per_rank shard may differ, so all readers get the lowest rank's.
    const bool may_differ = std::any_of(first, last, [](const Placement& p) { return p.per_rank; });
    Tile& tile = tiles.emplace_back(Tile{.box = first->box});
    for (auto it = first; it != (may_differ ? first + 1 : last); ++it) {
      tile.sources.push_back(it->source);
    }
    first = last;
  }
  tiles.shrink_to_fit();
  return tiles;
}

absl::Status CheckDisjoint(const Tiling& tiles, const TileIndex& index, SearchBudget& budget) {
  for (const Tile& tile : tiles) {
    const Tile* other = nullptr;
    RDMAD_RETURN_IF_ERROR(index.ForEachMeeting(tile.box, budget, [&](const Tile& met, int64_t) {
      if (&met != &tile && other == nullptr) other = &met;
    }));
    if (other == nullptr) continue;
    return InvalidArgument(
        "box %s of rank %d overlaps box %s of rank %d; shards must be disjoint or identical",
        tile.box.ToString(), tile.sources[0].rank, other->box.ToString(), other->sources[0].rank);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CountCovered(const TileIndex& index, const Box& region,
                                     SearchBudget& budget) {
  int64_t covered = 0;
  RDMAD_RETURN_IF_ERROR(index.ForEachMeeting(
      region, budget, [&](const Tile&, int64_t elements) { covered += elements; }));
  return covered;
}

// Narrows a region that is not fully covered to a part of it that is not covered at all, by
// cutting along the edges of the tiles.
absl::StatusOr<Box> FindGap(const Tiling& tiles, const TileIndex& index, Box region,
                            SearchBudget& budget) {
  for (const Tile& tile : tiles) {
    for (size_t d = 0; d < region.dimensions() && Intersect(tile.box, region); ++d) {
      for (const int64_t edge : {tile.box.offset[d], tile.box.end(d)}) {
        if (edge <= region.offset[d] || edge >= region.end(d)) continue;
        Box lower = region;
        lower.extent[d] = edge - region.offset[d];
        RDMAD_ASSIGN_OR_RETURN(const int64_t covered, CountCovered(index, lower, budget));
        if (covered < lower.Elements()) {
          region = std::move(lower);
        } else {
          region.extent[d] -= lower.extent[d];
          region.offset[d] = edge;
        }
      }
    }
  }
  return region;
}

}  // namespace

absl::StatusOr<Tiling> BuildTiling(DimsView shape, std::vector<Placement> placements,
                                   SearchBudget& budget) {
  std::set<int> ranks;
  for (const Placement& placed : placements) ranks.insert(placed.source.rank);
  Tiling tiles = MergeReplicas(std::move(placements));
  const TileIndex index(tiles);
  RDMAD_RETURN_IF_ERROR(CheckDisjoint(tiles, index, budget));

  const Box whole = Box::Whole(shape);
  RDMAD_ASSIGN_OR_RETURN(const int64_t covered, CountCovered(index, whole, budget));
  if (covered == whole.Elements()) return tiles;
  RDMAD_ASSIGN_OR_RETURN(const Box gap, FindGap(tiles, index, whole, budget));
  return InvalidArgument(
      "there is a gap at %s: the shards of %s cover %d of the %d elements of shape %s; check "
      "their offsets and the world size",
      gap.ToString(), FormatRanks({ranks.begin(), ranks.end()}), covered, whole.Elements(),
      FormatShape(shape));
}

}  // namespace rdmad::plan
