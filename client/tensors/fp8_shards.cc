#include "client/tensors/fp8_shards.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/fp8_layout.h"

namespace rdmad::tensors {
namespace {

std::string NameScales(absl::string_view weight, Fp8Scale kind) {
  return absl::StrCat(weight,
                      kind == Fp8Scale::kPerBlock ? kBlockScalesSuffix : kTensorScaleSuffix);
}

// With a world size of 1, reports a missing box now, rather than wait for its maxima until timeout.
absl::Status CheckAllIsHere(absl::Span<const LocalShard> shards) {
  absl::flat_hash_map<absl::string_view, std::set<Box>> boxes;
  for (const LocalShard& shard : shards) {
    if (shard.fp8) boxes[shard.name].insert(shard.box);
  }
  for (const LocalShard& shard : shards) {
    const auto held =
        SharesScales(shard) ? boxes.extract(shard.name) : decltype(boxes)::node_type();
    if (!held) continue;
    int64_t lacking = Box::Whole(shard.global_shape).Elements();
    for (const Box& box : held.mapped()) lacking -= std::min(lacking, box.Elements());
    if (lacking == 0) continue;
    return shard.Blame(InvalidArgument(
        "its box %s shares an FP8 scale with the rest of %s, but %d elements are in no shard, and "
        "the world size is 1; push from every rank, with its rank and the world size",
        shard.box.ToString(), FormatShape(shard.global_shape), lacking));
  }
  return absl::OkStatus();
}

absl::Status BlameName(absl::string_view name, absl::string_view weight) {
  return InvalidArgument(
      "%s is pushed, but is also the name for the FP8 scales of %s; leave it out, or do not "
      "quantise that weight",
      Quote(name), Quote(weight));
}

}  // namespace

absl::Status MarkFp8(Fp8Scale kind, LocalShard& shard) {
  if (kind > Fp8Scale::kPerBlock) return InvalidArgument("its fp8 is not an Fp8Scale");
  if (shard.cast_from) return InvalidArgument("it has both cast_to and fp8; set only one");
  if (!IsCastable(shard.dtype) || shard.global_shape.size() < 2) {
    return InvalidArgument(
        "it is %s %s, and fp8 takes F32, BF16 or F16 of two dimensions or more; leave fp8 unset",
        DTypeName(shard.dtype), FormatShape(shard.global_shape));
  }
  shard.fp8 = kind;
  shard.cast_from = std::exchange(shard.dtype, DType::kF8E4M3);
  return absl::OkStatus();
}

std::optional<Box> FindOwnScales(Fp8Scale kind, const Box& box) {
  if (kind == Fp8Scale::kPerBlock) return BlocksStartingIn(box);
  const bool is_first = std::ranges::all_of(box.offset, [](int64_t at) { return at == 0; });
  return is_first ? std::optional(Box()) : std::nullopt;
}

std::optional<LocalShard> ScalesOf(const LocalShard& weight) {
  if (!weight.fp8 || (weight.box.Elements() == 0 && weight.box.extent != weight.global_shape)) {
    return std::nullopt;
  }
  std::optional<Box> own = FindOwnScales(*weight.fp8, weight.box);
  if (!own) return std::nullopt;
  return LocalShard{
      .name = NameScales(weight.name, *weight.fp8),
      .dtype = DType::kF32,
      .global_shape = FindOwnScales(*weight.fp8, Box::Whole(weight.global_shape))->extent,
      .box = *std::move(own),
      .per_rank = weight.per_rank,
      .cast_from = weight.cast_from,
      .fp8 = weight.fp8};
}

std::optional<Box> FindUncutPart(const LocalShard& weight) {
  if (weight.box.Elements() == 0) return std::nullopt;
  if (weight.box.extent == weight.global_shape) return weight.box;
  if (weight.fp8 == Fp8Scale::kPerTensor) return std::nullopt;
  return FindWholeBlocks(weight.global_shape, weight.box);
}

bool SharesScales(const LocalShard& shard) {
  return shard.fp8 && !shard.IsScales() && shard.box.Elements() > 0 &&
         FindUncutPart(shard) != shard.box;
}

absl::Status CheckFp8Boxes(absl::Span<const LocalShard> shards, int world_size) {
  bool any_shares = false;
  for (const LocalShard& shard : shards) {
    if (!SharesScales(shard)) continue;
    any_shares = true;
    if (!shard.per_rank) continue;
    return shard.Blame(InvalidArgument(
        "its box %s shares an FP8 scale with other shards, so its values cannot differ by rank; "
        "leave it out of per_rank, or out of fp8",
        shard.box.ToString()));
  }
  return any_shares && world_size == 1 ? CheckAllIsHere(shards) : absl::OkStatus();
}

absl::Status CheckFp8Names(absl::Span<const LocalShard> shards,
                           const std::map<std::string, std::string>& aliases) {
  absl::flat_hash_map<absl::string_view, Fp8Scale> weights;
  for (const LocalShard& shard : shards) {
    if (shard.fp8 && !shard.IsScales()) weights.emplace(shard.name, *shard.fp8);
  }
  if (weights.empty()) return absl::OkStatus();

  // From the name of some scales to the name of their weight.
  absl::flat_hash_map<std::string, absl::string_view> taken;
  for (const auto& [name, kind] : weights) taken.emplace(NameScales(name, kind), name);
  for (const auto& [alias, target] : aliases) {
    const auto weight = weights.find(target);
    if (weight == weights.end()) continue;
    const std::string name = NameScales(alias, weight->second);
    const auto given = aliases.find(name);
    if (given == aliases.end() || given->second != NameScales(target, weight->second)) {
      taken.emplace(name, alias);
    }
  }
  for (const LocalShard& shard : shards) {
    const auto clash = shard.IsScales() ? taken.end() : taken.find(shard.name);
    if (clash != taken.end()) return BlameName(clash->first, clash->second);
  }
  for (const auto& [alias, target] : aliases) {
    const auto clash = taken.find(alias);
    if (clash != taken.end()) return BlameName(clash->first, clash->second);
  }
  return absl::OkStatus();
}

}  // namespace rdmad::tensors
