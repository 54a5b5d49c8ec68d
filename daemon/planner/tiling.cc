#include "daemon/planner/tiling.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "common/status.h"
#include "common/text.h"

namespace rdmad {
namespace {

Tiling MergeReplicas(std::vector<Placement> placements) {
  std::erase_if(placements, [](const Placement& placed) { return placed.box.Elements() == 0; });
  std::ranges::sort(placements, [](const Placement& a, const Placement& b) {
    if (a.box != b.box) return a.box < b.box;
    return std::tie(a.source.rank, a.source.entry) < std::tie(b.source.rank, b.source.entry);
  });
  Tiling tiles;
  for (auto first = placements.begin(); first != placements.end();) {
    const auto last = std::find_if(first, placements.end(),
                                   [&](const Placement& other) { return other.box != first->box; });
    // Where ranks may differ, every reader must still get the same one.
    const bool may_differ = std::any_of(first, last, [](const Placement& p) { return p.per_rank; });
    Tile& tile = tiles.emplace_back(Tile{.box = first->box});
    for (auto it = first; it != (may_differ ? first + 1 : last); ++it) {
      tile.sources.push_back(it->source);
    }
    first = last;
  }
  return tiles;
}

size_t MostFinelyCutDimension(const Tiling& tiles) {
  size_t best = 0;
  size_t best_cuts = 0;
  for (size_t d = 0; d < tiles.front().box.dimensions(); ++d) {
    std::set<int64_t> offsets;
    for (const Tile& tile : tiles) offsets.insert(tile.box.offset[d]);
    if (offsets.size() > best_cuts) std::tie(best, best_cuts) = std::pair(d, offsets.size());
  }
  return best;
}

// Sweeps along one dimension, so that only tiles side by side in it are compared.
absl::Status CheckDisjoint(const Tiling& tiles) {
  if (tiles.size() < 2) return absl::OkStatus();
  const size_t d = MostFinelyCutDimension(tiles);
  std::vector<const Tile*> order;
  order.reserve(tiles.size());
  for (const Tile& tile : tiles) order.push_back(&tile);
  std::ranges::stable_sort(order, {}, [d](const Tile* tile) { return tile->box.offset[d]; });
  for (size_t i = 0; i < order.size(); ++i) {
    const Tile& a = *order[i];
    for (size_t j = i + 1; j < order.size() && order[j]->box.offset[d] < a.box.end(d); ++j) {
      const Tile& b = *order[j];
      if (!Intersect(a.box, b.box)) continue;
      return InvalidArgument(
          "box %s of rank %d overlaps box %s of rank %d; shards must be disjoint or identical",
          a.box.ToString(), a.sources[0].rank, b.box.ToString(), b.sources[0].rank);
    }
  }
  return absl::OkStatus();
}

int64_t CoveredElements(const Tiling& tiles, const Box& region) {
  int64_t covered = 0;
  for (const Tile& tile : tiles) {
    if (const auto common = Intersect(tile.box, region)) covered += common->Elements();
  }
  return covered;
}

// Narrows a region that is not fully covered to a part of it that is not covered at all, by
// cutting along the edges of the tiles.
Box FindGap(const Tiling& tiles, Box region) {
  for (const Tile& tile : tiles) {
    for (size_t d = 0; d < region.dimensions() && Intersect(tile.box, region); ++d) {
      for (const int64_t edge : {tile.box.offset[d], tile.box.end(d)}) {
        if (edge <= region.offset[d] || edge >= region.end(d)) continue;
        Box lower = region;
        lower.extent[d] = edge - region.offset[d];
        if (CoveredElements(tiles, lower) < lower.Elements()) {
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

absl::StatusOr<Tiling> BuildTiling(DimsView shape, std::vector<Placement> placements) {
  std::set<int> ranks;
  for (const Placement& placed : placements) ranks.insert(placed.source.rank);
  Tiling tiles = MergeReplicas(std::move(placements));
  RDMAD_RETURN_IF_ERROR(CheckDisjoint(tiles));

  const Box whole = Box::Whole(shape);
  const int64_t covered = CoveredElements(tiles, whole);
  if (covered == whole.Elements()) return tiles;
  return InvalidArgument(
      "there is a gap at %s: the shards of %s cover %d of the %d elements of shape %s; check "
      "their offsets and the world size",
      FindGap(tiles, whole).ToString(), FormatRanks({ranks.begin(), ranks.end()}), covered,
      whole.Elements(), FormatShape(shape));
}

}  // namespace rdmad
