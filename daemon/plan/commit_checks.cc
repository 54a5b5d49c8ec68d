#include "daemon/plan/commit_checks.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/plan/scaling.h"
#include "kernels/cast.h"
#include "kernels/fp8_layout.h"

namespace rdmad::plan {
namespace {

// ZeRO-3 leaves buffers and small parameters, such as adapters, in place, so placeholders need not
// be the majority. A version is also refused if at least kManyPlaceholders weights, and at least `1
// / kWeightsPerPlaceholder` of all weights, are placeholders.
constexpr size_t kManyPlaceholders = 8;
constexpr size_t kWeightsPerPlaceholder = 4;

struct PlaceholderCount {
  void Add(const TensorSpec& tensor) {
    ++all;
    if (tensor.shape.size() != 1 || tensor.shape[0] != 0 || !IsCastable(tensor.dtype)) return;
    if (placeholders++ == 0) first = &tensor;
  }
  bool AreMost() const { return 2 * placeholders > all; }
  bool AreMany() const {
    return placeholders >= kManyPlaceholders && placeholders * kWeightsPerPlaceholder >= all;
  }

  size_t all = 0;
  size_t placeholders = 0;
  const TensorSpec* first = nullptr;
};

absl::Status BlamePlaceholder(const std::string& what, const TensorSpec& example) {
  return InvalidArgument(
      "%s, such as %s of shape %s. Parameters that are not gathered look so under DeepSpeed "
      "ZeRO-3; push inside deepspeed.zero.GatheredParameters, or from a generator that gathers "
      "each",
      what, Quote(example.name), FormatShape(example.shape));
}

absl::Status CheckNotPlaceholders(const Manifest& manifest) {
  if (manifest.size_bytes() == 0) {
    return BlamePlaceholder("every tensor is an empty placeholder", *manifest.tensors()[0].spec);
  }
  PlaceholderCount tensors;
  PlaceholderCount weights;
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    tensors.Add(*tensor.spec);
    if (absl::EndsWith(tensor.spec->name, "weight")) weights.Add(*tensor.spec);
  }
  const bool by_weights = weights.AreMost() || weights.AreMany();
  // A tensor whose name does not end in "weight" may be a buffer that is empty on purpose.
  if (!by_weights && (weights.all > weights.placeholders || !tensors.AreMost())) {
    return absl::OkStatus();
  }
  return BlamePlaceholder(absl::StrFormat("%d of the %d tensors are empty placeholders",
                                          tensors.placeholders, tensors.all),
                          *(by_weights ? weights : tensors).first);
}

// Detects scales that one rank made for its own shard, but pushed as if for the whole weight. Their
// shape may happen to fit the whole weight under some other scaling scheme.
bool AreScalesOfOneShard(const Manifest::Tensor& weight, const Manifest::Tensor& scales) {
  const Dims& whole = weight.spec->shape;
  const Dims& shape = scales.spec->shape;
  const int64_t count = Box::Whole(shape).Elements();
  if (weight.tiling->size() < 2 || scales.tiling->size() != 1 || count == 1 || whole.size() < 2 ||
      AreBlockScales(whole, shape)) {
    return false;
  }
  return std::ranges::any_of(*weight.tiling, [&](const Tile& tile) {
    const Dims& shard = tile.box.extent;
    const bool by_row = whole.size() == 2 && shape.front() == count && count == shard[0] &&
                        std::ranges::count(whole, count) == 0;
    return by_row || AreBlockScales(shard, shape);
  });
}

absl::Status CheckScalesCover(const Manifest::Tensor& weight, const Manifest::Tensor& scales) {
  if (Scaling::Infer(*weight.spec, *scales.spec) && !AreScalesOfOneShard(weight, scales)) {
    return absl::OkStatus();
  }
  const Dims& shape = weight.spec->shape;
  return weight.spec->Blame(InvalidArgument(
      "it is %s, and its scales %s of shape %s do not cover it%s. If they are one rank's share, "
      "push them as a shard, with their offset and global shape",
      weight.spec->DescribeType(), Quote(scales.spec->name), FormatShape(scales.spec->shape),
      shape.size() < 2
          ? ""
          : ": blocks of 128 x 128 would need " + FormatShape(BlocksOf(Box::Whole(shape)).extent)));
}

absl::Status CheckAllScalesCover(const Manifest& manifest) {
  // A tiling stands for a shape and its cuts, so a model has few of these pairs.
  absl::flat_hash_set<std::pair<const Tiling*, const Tiling*>> checked;
  const auto check = [&](absl::string_view name, const Manifest::Tensor& scales) {
    for (const absl::string_view suffix : kScaleSuffixes) {
      if (!absl::EndsWith(name, suffix)) continue;
      const std::optional<uint32_t> found = manifest.Find(absl::StripSuffix(name, suffix));
      if (!found) continue;
      const Manifest::Tensor& weight = manifest.tensors()[*found];
      if (IsFp8Weight(weight.spec->dtype) && checked.emplace(weight.tiling, scales.tiling).second) {
        return CheckScalesCover(weight, scales);
      }
    }
    return absl::OkStatus();
  };
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    RDMAD_RETURN_IF_ERROR(check(tensor.spec->name, tensor));
  }
  for (const auto& [alias, target] : manifest.aliases()) {
    RDMAD_RETURN_IF_ERROR(check(alias, manifest.tensors()[*manifest.Find(alias)]));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckMayCommit(const Manifest& manifest) {
  if (manifest.tensors().empty()) {
    return InvalidArgument("no rank pushed a tensor; check for an iterator that was used up");
  }
  if (manifest.replicas() > kMaxReplicasInVersion) {
    return InvalidArgument(
        "its ranks push %d replicas, which must all be compared, and a version may have at most "
        "%d; "
        "push each replicated tensor from one rank",
        manifest.replicas(), kMaxReplicasInVersion);
  }
  RDMAD_RETURN_IF_ERROR(CheckNotPlaceholders(manifest));
  return CheckAllScalesCover(manifest);
}

}  // namespace rdmad::plan
