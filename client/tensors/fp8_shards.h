#pragma once

// What a push that quantises adds to its layout, and the layouts that it refuses.

#include <map>
#include <string>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// Turns a shard of the caller's type into the weight that the version will hold.
absl::Status MarkFp8(Fp8Scale kind, LocalShard& shard);

// The scales that a box of a weight is the one to push: those whose first element it has. One scale
// for the tensor has no empty box, so there may be none.
std::optional<Box> FindOwnScales(Fp8Scale kind, const Box& box);

// The shard of them that follows a weight's. One that holds nothing of its tensor has none.
std::optional<LocalShard> ScalesOf(const LocalShard& weight);

// The part of a weight whose scales depend on no other shard, if any does.
std::optional<Box> FindUncutPart(const LocalShard& weight);

// Whether it is a weight to which there is more than that.
bool SharesScales(const LocalShard& shard);

// Checks for shared scales that no other rank could complete.
absl::Status CheckFp8Boxes(absl::Span<const LocalShard> shards, int world_size);

// Checks that the caller uses no name that scales will take, under a weight's name or its aliases.
absl::Status CheckFp8Names(absl::Span<const LocalShard> shards,
                           const std::map<std::string, std::string>& aliases);

}  // namespace rdmad::tensors
