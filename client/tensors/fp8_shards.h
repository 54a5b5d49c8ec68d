#pragma once

// What a push that quantises adds to its layout, and the layouts that it refuses.

#include <map>
#include <string>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// Turns a shard of the caller's type into the weight that the version will hold.
absl::Status MarkFp8(Fp8Scale kind, LocalShard& shard);

// The shard that goes with such a weight's. One that holds nothing of its tensor has none.
std::optional<LocalShard> ScalesOf(const LocalShard& weight);

// Checks that each scale depends on one shard alone, so that no rank needs another's values.
absl::Status CheckFp8Boxes(absl::Span<const LocalShard> shards);

// Checks that the caller uses no name that scales will take, under a weight's name or its aliases.
absl::Status CheckFp8Names(absl::Span<const LocalShard> shards,
                           const std::map<std::string, std::string>& aliases);

}  // namespace rdmad::tensors
