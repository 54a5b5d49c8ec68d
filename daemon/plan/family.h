#pragma once

#include <cstdint>
#include <vector>

#include "daemon/plan/cuts.h"
#include "daemon/plan/match.h"

namespace rdmad::plan {

// Wanted shards that are the same box of tensors that are cut alike. A model has very many tensors
// but few families, and each family is planned once.
struct Family {
  struct Member {
    uint32_t tensor;  // An index into the manifest's tensors.
    uint32_t want;
  };

  // A second request for a member's tensor, such as under a tied name.
  struct Echo {
    uint32_t member;
    uint32_t want;
  };

  // For each member, the shard that `source` stands for.
  ShardList ListShards(const Manifest& manifest, const TileSource& source) const;

  DType dtype;
  const Box* box;
  std::vector<Member> members;  // Sorted by tensor, whatever the reader's order. Not empty.
  std::vector<Echo> echoes;     // Sorted by member.
};

// The families point into `wants`.
std::vector<Family> FindFamilies(const Manifest& manifest, const Layout& wants,
                                 const Matches& tensors);

}  // namespace rdmad::plan
