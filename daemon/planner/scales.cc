#include "daemon/planner/scales.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/fp8_layout.h"

namespace rdmad {
namespace {

// Each box of a weight is compared with each of its scales', so more than this go unchecked.
constexpr size_t kMostScaleBoxes = 256;

// What a destination has under one weight's name with one suffix.
struct WantedScales {
  const TensorSpec* tensor = nullptr;
  bool found = false;
  absl::InlinedVector<const Box*, 1> boxes;
};
using WantedBySuffix = std::array<WantedScales, kScaleSuffixes.size()>;

absl::flat_hash_map<absl::string_view, WantedBySuffix> IndexScales(const Layout& wants,
                                                                   const Matches& tensors) {
  absl::flat_hash_map<absl::string_view, WantedBySuffix> by_weight;
  for (size_t want = 0; want < wants.shards.size(); ++want) {
    const Layout::Shard& shard = wants.shards[want];
    for (size_t i = 0; i < kScaleSuffixes.size(); ++i) {
      absl::string_view weight = shard.tensor.name;
      if (!absl::ConsumeSuffix(&weight, kScaleSuffixes[i])) continue;
      WantedScales& scales = by_weight[weight][i];
      scales.tensor = &shard.tensor;
      scales.found = tensors[want].has_value();
      const auto is_same = [&](const Box* box) { return *box == shard.box; };
      if (scales.boxes.size() <= kMostScaleBoxes && std::ranges::none_of(scales.boxes, is_same)) {
        scales.boxes.push_back(&shard.box);
      }
    }
  }
  return by_weight;
}

// Skipping what the version lacks must not update half of a unit.
absl::Status CheckSkips(bool weight_found, const WantedBySuffix& wanted) {
  const bool scales_found = std::ranges::any_of(wanted, &WantedScales::found);
  for (const WantedScales& scales : wanted) {
    if (scales.tensor == nullptr || weight_found == scales_found || scales.found != scales_found) {
      continue;
    }
    return NotFound(
        "the version has %s %s, so the destination's two would no longer match; push both",
        weight_found ? "this FP8 weight but not its scales"
                     : "not this FP8 weight, only its scales",
        Quote(scales.tensor->name));
  }
  return absl::OkStatus();
}

absl::Status CheckScaleBoxes(const Layout::Shard& weight, const WantedScales& scales) {
  if (!AreBlockScales(weight.tensor.shape, scales.tensor->shape) ||
      scales.boxes.size() > kMostScaleBoxes) {
    return absl::OkStatus();
  }
  absl::Status fit = CheckScalesFit(weight.tensor.shape, weight.box, scales.boxes);
  if (fit.ok()) return fit;
  return WithAdvice(fit,
                    absl::StrCat("Cut it at multiples of 128, and ", Quote(scales.tensor->name),
                                 " at the same blocks; or pull with strict off, if the "
                                 "destination allows for that"));
}

}  // namespace

Aliases ListImpliedAliases(const Manifest& manifest) {
  Aliases implied;
  for (const auto& [alias, target] : manifest.aliases()) {
    if (!IsFp8Weight(manifest.tensors()[*manifest.Find(target)].spec->dtype)) continue;
    for (const absl::string_view suffix : kScaleSuffixes) {
      const std::optional<uint32_t> scales = manifest.Find(absl::StrCat(target, suffix));
      const std::string name = absl::StrCat(alias, suffix);
      if (scales && !manifest.Find(name)) implied[name] = manifest.tensors()[*scales].spec->name;
    }
  }
  return implied;
}

absl::Status CheckScalesAreWanted(const Manifest& manifest, const Layout& wants,
                                  const Matches& tensors) {
  const auto is_weight = [](const Layout::Shard& want) { return IsFp8Weight(want.tensor.dtype); };
  const auto is_first = [&](const Layout::Shard& want) {
    return want.tensor.name == wants.shards.front().tensor.name;
  };
  // Whoever asks for one tensor alone has not overlooked another.
  if (wants.everything || wants.only_compared || std::ranges::none_of(wants.shards, is_weight) ||
      std::ranges::all_of(wants.shards, is_first)) {
    return absl::OkStatus();
  }

  const auto by_weight = IndexScales(wants, tensors);
  const absl::flat_hash_set<std::optional<uint32_t>> matched(tensors.begin(), tensors.end());
  const WantedBySuffix none;
  std::string name;
  for (size_t want = 0; want < wants.shards.size(); ++want) {
    const Layout::Shard& weight = wants.shards[want];
    if (!is_weight(weight)) continue;
    const auto entry = by_weight.find(weight.tensor.name);
    const WantedBySuffix& wanted = entry == by_weight.end() ? none : entry->second;
    for (size_t i = 0; tensors[want] && i < kScaleSuffixes.size(); ++i) {
      if (wanted[i].found) {
        if (wants.skip_missing) continue;
        RDMAD_RETURN_IF_ERROR(weight.tensor.Blame(CheckScaleBoxes(weight, wanted[i])));
        continue;
      }
      name.assign(weight.tensor.name).append(kScaleSuffixes[i].data(), kScaleSuffixes[i].size());
      const std::optional<uint32_t> scales = manifest.Find(name);
      // A tied weight's scales may be wanted under its twin's name.
      if (weight.box.Elements() == 0 || !scales || matched.contains(scales)) continue;
      return weight.tensor.Blame(
          InvalidArgument("it is FP8, and the destination lacks its scales; add %s", Quote(name)));
    }
    RDMAD_RETURN_IF_ERROR(weight.tensor.Blame(CheckSkips(tensors[want].has_value(), wanted)));
  }
  return absl::OkStatus();
}

}  // namespace rdmad
