#include "client/tensors/fp8_shards.h"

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

absl::Status CheckFp8Box(const LocalShard& weight) {
  if (weight.fp8 == Fp8Scale::kPerBlock) return CheckWholeBlocks(weight.global_shape, weight.box);
  if (weight.box.Elements() == 0 || weight.box.extent == weight.global_shape) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "one FP8 scale for the tensor depends on all of %s, but this shard is only %s. Use block "
      "scales, or gather it before the push",
      FormatShape(weight.global_shape), weight.box.ToString());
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

std::optional<LocalShard> ScalesOf(const LocalShard& weight) {
  if (!weight.fp8 || (weight.box.Elements() == 0 && weight.box.extent != weight.global_shape)) {
    return std::nullopt;
  }
  LocalShard scales = {.name = NameScales(weight.name, *weight.fp8),
                       .dtype = DType::kF32,
                       .per_rank = weight.per_rank,
                       .cast_from = weight.cast_from,
                       .fp8 = weight.fp8};
  if (weight.fp8 == Fp8Scale::kPerBlock) {
    scales.global_shape = BlocksOf(Box::Whole(weight.global_shape)).extent;
    scales.box = BlocksOf(weight.box);
  }
  return scales;
}

absl::Status CheckFp8Boxes(absl::Span<const LocalShard> shards) {
  for (const LocalShard& shard : shards) {
    if (shard.fp8 && !shard.IsScales()) RDMAD_RETURN_IF_ERROR(shard.Blame(CheckFp8Box(shard)));
  }
  return absl::OkStatus();
}

absl::Status CheckFp8Names(absl::Span<const LocalShard> shards,
                           const std::map<std::string, std::string>& aliases) {
  absl::flat_hash_map<absl::string_view, Fp8Scale> weights;
  for (const LocalShard& shard : shards) {
    if (shard.fp8 && !shard.IsScales()) weights.emplace(shard.name, *shard.fp8);
  }
  if (weights.empty()) return absl::OkStatus();

  absl::flat_hash_map<std::string, absl::string_view> taken;  // By which weight.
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
