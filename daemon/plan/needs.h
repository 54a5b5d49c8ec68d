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

// What a reader needs from one rank: the same box of the family members in [first, first + count),
// and the rank's shards that hold that box.
struct Need {
  const Family* family;
  const Box* held;
  ShardList shards;  // Indexed by member, for the whole family.
  uint32_t first;
  uint32_t count;

  // A large remote box is split into `stripes`, each from another replica. This is the index of
  // one.
  uint32_t stripe = 0;
  uint32_t stripes = 1;

  Box box() const { return *Intersect(*held, *family->box); }
  bool is_whole() const { return family->box->Contains(*held); }
  uint32_t end() const { return first + count; }
  uint32_t ShardOf(uint32_t member) const { return (*shards)[member]; }
};

using Needs = std::deque<Need>;

// Finds which rank gives what to a reader. A few thousand row shards and as many column shards
// overlap in millions of places, so the overlaps are counted before any is stored.
class NeedFinder {
 public:
  struct Size {
    uint64_t copies = 0;        // How many copies the client will make.
    uint64_t memory_bytes = 0;  // An upper bound, for the needs and their plan.
  };

  // The arguments must outlive this object.
  NeedFinder(const Manifest& manifest, const std::vector<Family>& families,
             const std::vector<Reach>& reach_by_rank)
      : manifest_(manifest), families_(families), reach_(reach_by_rank) {}

  // Fails as soon as the number of copies exceeds kMaxCopiesInPlan.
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
