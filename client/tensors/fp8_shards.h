#pragma once

// The scale shards that an FP8 push adds to its layout, and the checks on such a layout.

#include <map>
#include <string>

#include "client/tensors/local_shards.h"

namespace rdmad::tensors {

// Marks a shard for quantisation: its `dtype` becomes F8_E4M3, and `cast_from` the caller's type.
absl::Status MarkFp8(Fp8Scale kind, LocalShard& shard);

// Returns the box of scales that the shard with `box` pushes: those whose first element it holds. A
// per-tensor scale is a scalar, which has no empty box, so the other shards get nullopt.
std::optional<Box> FindOwnScales(Fp8Scale kind, const Box& box);

// Returns the shard of scales that follows `weight` in the layout. Returns nullopt if the weight is
// not quantised, is an empty shard of a larger tensor, or does not own its per-tensor scale.
std::optional<LocalShard> ScalesOf(const LocalShard& weight);

// Returns the box of a weight whose scales depend on no other shard, or nullopt if there is none.
std::optional<Box> FindUncutPart(const LocalShard& weight);

// Returns whether `shard` is an FP8 weight with a scale that also covers another shard.
bool SharesScales(const LocalShard& shard);

// Refuses shared scales that other ranks could never complete, or that are on `per_rank` shards.
absl::Status CheckFp8Boxes(absl::Span<const LocalShard> shards, int world_size);

// Checks that the caller does not push a name that is needed for the scales of a weight or alias.
absl::Status CheckFp8Names(absl::Span<const LocalShard> shards,
                           const std::map<std::string, std::string>& aliases);

}  // namespace rdmad::tensors
