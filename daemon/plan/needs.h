#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/plan/family.h"
#include "daemon/plan/plan.h"
#include "daemon/plan/tile_index.h"

namespace rdmad::plan {

// The same box of some consecutive members of a family, and the shards of one rank that hold it.
struct Need {
  const Family* family;
  const Box* held;
  ShardList shards;  // For all members.
  uint32_t first;
  uint32_t count;

  // From another node, a large box comes in stripes, each from another replica. This is one.
  uint32_t stripe = 0;
  uint32_t stripes = 1;

  Box box() const { return *Intersect(*held, *family->box); }
  bool is_whole() const { return family->box->Contains(*held); }
  uint32_t end() const { return first + count; }
  uint32_t ShardOf(uint32_t member) const { return (*shards)[member]; }
};

using Needs = std::deque<Need>;

// Finds which rank gives what to a reader. A few thousand rows and as many columns overlap in
// millions of places, so the overlaps are counted before any is stored.
class NeedFinder {
 public:
  struct Size {
    uint64_t copies = 0;        // That the client will make.
    uint64_t memory_bytes = 0;  // The most that the needs, and a plan of them, will take.
  };

  // These must outlive it.
  NeedFinder(const Manifest& manifest, const std::vector<Family>& families,
             const std::vector<Reach>& reach_by_rank)
      : manifest_(manifest), families_(families), reach_(reach_by_rank) {}

  // Fails as soon as the count passes the limit.
  absl::StatusOr<Size> Measure();
  absl::StatusOr<std::map<int, Needs>> ListByRank();

 private:
  const Manifest::Tensor& EldestOf(const Family& family) const;
  const TileIndex& IndexFor(const Family& family);
  const TileSource& NearestReplica(const Tile& tile);
  const TileSource& ChooseReplica(const Tile& tile, size_t turn);
  uint32_t CountStripes(const Family& family, const Tile& tile, int64_t elements);
  void AddSize(const Family& family, const Tile& tile, int64_t elements, Size& size);

  const Manifest& manifest_;
  const std::vector<Family>& families_;
  const std::vector<Reach>& reach_;
  absl::flat_hash_map<const Tiling*, TileIndex> indexes_;
  absl::flat_hash_map<const Tile*, const TileSource*> nearest_;  // Of tiles that have replicas.
};

}  // namespace rdmad::plan
