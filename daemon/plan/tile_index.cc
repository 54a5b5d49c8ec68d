#include "daemon/plan/tile_index.h"

#include <span>

#include "common/status.h"

namespace rdmad::plan {
namespace {

constexpr size_t kTilesInLeaf = 8;

using TileSpan = std::span<const Tile*>;

Box BoundsOf(TileSpan tiles) {
  Box bounds = tiles.front()->box;
  for (const Tile* tile : tiles) {
    for (size_t d = 0; d < bounds.dimensions(); ++d) {
      const int64_t end = std::max(bounds.end(d), tile->box.end(d));
      bounds.offset[d] = std::min(bounds.offset[d], tile->box.offset[d]);
      bounds.extent[d] = end - bounds.offset[d];
    }
  }
  return bounds;
}

// The dimension in which the tiles are smallest relative to `bounds`. Splitting there leaves the
// fewest tiles across the split.
size_t FinestDimension(TileSpan tiles, const Box& bounds) {
  std::vector<double> spanned(bounds.dimensions());
  for (const Tile* tile : tiles) {
    for (size_t d = 0; d < spanned.size(); ++d) {
      spanned[d] +=
          static_cast<double>(tile->box.extent[d]) / static_cast<double>(bounds.extent[d]);
    }
  }
  return std::ranges::min_element(spanned) - spanned.begin();
}

}  // namespace

absl::Status SearchBudget::Check() const {
  if (steps_left_ >= 0) return absl::OkStatus();
  return InvalidArgument(
      "the shards interleave too intricately: finding which of them meet takes more than %d steps, "
      "and %d for each; cut the tensor along a grid",
      kSteps, kStepsPerSearch);
}

TileIndex::TileIndex(const Tiling& tiles) {
  tiles_.reserve(tiles.size());
  for (const Tile& tile : tiles) tiles_.push_back(&tile);
  if (!tiles.empty()) AddNodes(0, tiles.size());
}

void TileIndex::AddNodes(size_t first, size_t end) {
  const TileSpan tiles = TileSpan(tiles_).subspan(first, end - first);
  const size_t index = nodes_.size();
  nodes_.push_back({BoundsOf(tiles), first, end});
  if (tiles.size() > kTilesInLeaf) {
    const size_t d = FinestDimension(tiles, nodes_[index].bounds);
    // Addresses break ties. They are within one vector, so their order is the tiling's.
    const auto place = [d](const Tile* tile) { return std::pair(tile->box.offset[d], tile); };
    if (!std::ranges::is_sorted(tiles, {}, place)) std::ranges::sort(tiles, {}, place);
    AddNodes(first, first + (tiles.size() / 2));
    AddNodes(first + (tiles.size() / 2), end);
  }
  nodes_[index].after = nodes_.size();
}

}  // namespace rdmad::plan
