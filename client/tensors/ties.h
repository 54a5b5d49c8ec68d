#pragma once

// Finds ties: shards that are exactly the same view of the same memory, as tied weights are.

#include <map>
#include <string>
#include <vector>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// Maps the index of each tied shard to that of the first shard with the same memory and box.
using Ties = std::map<int, int>;

// Ignores empty shards, and those marked in `skipped`, which may be empty.
Ties FindTies(absl::Span<const LocalShard> shards, const std::vector<bool>& skipped = {});

// Returns a serialised v1::Layout with only aliases: one for each name all of whose shards are tied
// to another name's.
std::string SerialiseTies(absl::Span<const LocalShard> shards);

}  // namespace rdmad::tensors
