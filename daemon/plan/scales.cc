#include "daemon/plan/scales.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/plan/remainder.h"
#include "daemon/plan/scaling.h"
#include "kernels/fp8_layout.h"

namespace rdmad::plan {
namespace {

// Each box of a weight is compared with each box of its scales. This many comparisons take a few
// seconds.
constexpr size_t kMostBoxComparisons = size_t{1} << 25U;

absl::Status CheckComparisons(size_t count) {
  if (count <= kMostBoxComparisons) return absl::OkStatus();
  return ResourceExhausted(
      "FP8 weights and their scales are wanted in too many boxes to compare, in more than %d "
      "comparisons; join some, or pull with strict off",
      kMostBoxComparisons);
}

// What a destination has of one tensor of scales.
struct WantedScales {
  const TensorSpec* tensor = nullptr;
  std::optional<uint32_t> found;
  absl::InlinedVector<const Box*, 1> boxes;
};
using WantedBySuffix = std::array<WantedScales, kScaleSuffixes.size()>;

// Skipping tensors that the version lacks must not update a weight without its scales, or the
// reverse.
absl::Status CheckSkips(bool weight_found, const WantedBySuffix& wanted) {
  const auto is_found = [](const WantedScales& scales) { return scales.found.has_value(); };
  const bool scales_found = std::ranges::any_of(wanted, is_found);
  for (const WantedScales& scales : wanted) {
    if (scales.tensor == nullptr || weight_found == scales_found ||
        is_found(scales) != scales_found) {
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

class ScalesCheck {
 public:
  ScalesCheck(const Manifest& manifest, const Layout& wants, const Matching& matching)
      : manifest_(manifest), wants_(wants), matching_(matching) {
    for (size_t want = 0; want < wants.shards.size(); ++want) {
      const Layout::Shard& shard = wants.shards[want];
      const std::optional<uint32_t> found = matching.tensors[want];
      const auto add_to = [&](WantedScales& scales) {
        scales.tensor = &shard.tensor;
        scales.found = found;
        scales.boxes.push_back(&shard.box);
      };
      for (size_t i = 0; i < kScaleSuffixes.size(); ++i) {
        absl::string_view weight = shard.tensor.name;
        if (!absl::ConsumeSuffix(&weight, kScaleSuffixes[i])) continue;
        add_to(by_weight_[weight][i]);
        if (found) add_to(by_tensor_[*found]);
      }
    }
  }

  absl::Status CheckWeight(size_t want) {
    const Layout::Shard& weight = wants_.shards[want];
    const bool found = matching_.tensors[want].has_value();
    const WantedBySuffix& wanted = by_weight_[weight.tensor.name];
    for (size_t i = 0; found && weight.box.Elements() > 0 && i < kScaleSuffixes.size(); ++i) {
      RDMAD_RETURN_IF_ERROR(CheckScales(want, kScaleSuffixes[i], wanted[i]));
    }
    return CheckSkips(found, wanted);
  }

  // Fails early if CheckWeight is certain to exceed kMostBoxComparisons.
  absl::Status CheckSize() const {
    if (wants_.skip_missing) return absl::OkStatus();
    size_t least = 0;
    for (size_t want = 0; want < wants_.shards.size(); ++want) {
      const auto& [tensor, box, per_rank] = wants_.shards[want];
      if (!IsFp8Weight(tensor.dtype) || !matching_.tensors[want] || box.Elements() == 0) continue;
      const auto wanted = by_weight_.find(tensor.name);
      if (wanted == by_weight_.end()) continue;
      for (const WantedScales& scales : wanted->second) least += scales.boxes.size();
    }
    return CheckComparisons(least);
  }

 private:
  // `beside` is what the destination has under the weight's own name with that suffix.
  absl::Status CheckScales(size_t want, absl::string_view suffix, const WantedScales& beside) {
    const Layout::Shard& weight = wants_.shards[want];
    const std::string held_name = absl::StrCat(matching_.held_names[want], suffix);
    const std::optional<uint32_t> own = manifest_.Find(held_name);
    if (beside.found) {
      if (!own || own == beside.found) return CheckBoxes(weight, beside);
      return InvalidArgument(
          "its scales in the version are %s, but %s would get others; push each FP8 weight and its "
          "scales under one name",
          Quote(held_name), Quote(beside.tensor->name));
    }
    if (!own) return absl::OkStatus();
    // A tied weight's scales may be wanted under the other weight's name.
    if (by_tensor_.contains(*own)) return CheckBoxes(weight, by_tensor_[*own]);
    return InvalidArgument("it is FP8, and the destination lacks its scales; add %s",
                           Quote(absl::StrCat(weight.tensor.name, suffix)));
  }

  absl::Status CheckBoxes(const Layout::Shard& weight, const WantedScales& scales) {
    if (wants_.skip_missing) return absl::OkStatus();
    RDMAD_RETURN_IF_ERROR(CountComparisons(scales.boxes.size()));
    const bool by_block = AreBlockScales(weight.tensor.shape, scales.tensor->shape);
    absl::Status fit;
    if (by_block) fit = CheckScalesFit(weight.tensor.shape, weight.box, scales.boxes);
    // CheckScalesFit only adds up sizes, which proves nothing if the boxes of scales may overlap.
    if (fit.ok() && (!by_block || scales.boxes.size() > 1)) fit = CheckCovered(weight, scales);
    if (!absl::IsInvalidArgument(fit)) return fit;
    return WithAdvice(
        fit, absl::StrCat(by_block ? "Cut it at multiples of 128, and " : "Cut it and ",
                          Quote(scales.tensor->name),
                          by_block ? " at the same blocks" : " at the same places",
                          "; or pull with strict off, if the destination allows for that"));
  }

  absl::Status CheckCovered(const Layout::Shard& weight, const WantedScales& scales) {
    const std::optional<Scaling> scaling = Scaling::Infer(weight.tensor, *scales.tensor);
    if (!scaling || scaling->axes.empty()) return absl::OkStatus();
    const Box needed = scaling->Needed(weight.box);
    std::vector<Box> lacking = {needed};
    for (const Box* box : scales.boxes) {
      RDMAD_RETURN_IF_ERROR(CountComparisons(lacking.size()));
      const Box held = scaling->Held(*box);
      const auto touched = std::ranges::partition(
          lacking, [&](const Box& gap) { return !Intersect(gap, held).has_value(); });
      const std::vector<Box> gaps(touched.begin(), touched.end());
      lacking.erase(touched.begin(), touched.end());
      for (const Box& gap : gaps) AddRemainder(gap, *Intersect(gap, held), lacking);
      if (lacking.empty()) return absl::OkStatus();
    }
    const auto describe = [&](const Box& box) {
      return scaling->InScales(box, scales.tensor->shape).ToString();
    };
    return InvalidArgument("its box %s needs box %s of its scales, but comes without %s",
                           weight.box.ToString(), describe(needed), describe(lacking.front()));
  }

  absl::Status CountComparisons(size_t count) {
    comparisons_ += count;
    return CheckComparisons(comparisons_);
  }

  const Manifest& manifest_;
  const Layout& wants_;
  const Matching& matching_;
  absl::flat_hash_map<absl::string_view, WantedBySuffix> by_weight_;  // By the reader's name.
  absl::flat_hash_map<uint32_t, WantedScales> by_tensor_;             // By index in the manifest.
  size_t comparisons_ = 0;
};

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
                                  const Matching& matching) {
  const auto is_weight = [](const Layout::Shard& want) { return IsFp8Weight(want.tensor.dtype); };
  const auto is_first = [&](const Layout::Shard& want) {
    return want.tensor.name == wants.shards.front().tensor.name;
  };
  // A reader that asks for a single tensor is assumed to have left out its scales on purpose.
  if (wants.everything || wants.only_compared || std::ranges::none_of(wants.shards, is_weight) ||
      std::ranges::all_of(wants.shards, is_first)) {
    return absl::OkStatus();
  }

  ScalesCheck check(manifest, wants, matching);
  RDMAD_RETURN_IF_ERROR(check.CheckSize());
  for (size_t want = 0; want < wants.shards.size(); ++want) {
    const Layout::Shard& shard = wants.shards[want];
    if (is_weight(shard)) RDMAD_RETURN_IF_ERROR(shard.tensor.Blame(check.CheckWeight(want)));
  }
  return absl::OkStatus();
}

}  // namespace rdmad::plan
