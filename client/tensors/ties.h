#pragma once

// Destinations that are the very same view of the same memory, as tied weights are.

#include <map>
#include <string>
#include <vector>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// From each shard that is the same memory and box as an earlier one, to the first such.
using Ties = std::map<int, int>;

// Passes over empty shards, and those that are marked in `skipped`, which may be empty.
Ties FindTies(absl::Span<const LocalShard> shards, const std::vector<bool>& skipped = {});

// A v1::Layout with only aliases: the names all of whose shards are tied to another name's.
std::string SerialiseTies(absl::Span<const LocalShard> shards);

}  // namespace rdmad::tensors
