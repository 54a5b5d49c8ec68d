#include "daemon/plan/mismatch.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/plan/adapters.h"
#include "kernels/cast.h"
#include "kernels/fp8_layout.h"
#include "kernels/tensor_names.h"

namespace rdmad::plan {
namespace {

using NameList = absl::Span<const absl::string_view>;

constexpr size_t kMaxTypoBytes = 2;
constexpr size_t kNamesListed = 3;

std::string AdviseOnType(const TensorSpec& held, const TensorSpec& wanted) {
  if (wanted.shape == Dims{0} && held.shape != wanted.shape) {
    return "that is a placeholder, as under DeepSpeed ZeRO-3, so pull inside "
           "deepspeed.zero.GatheredParameters";
  }
  if (held.shape == wanted.shape) {
    if (IsCastable(held.dtype) && IsCastable(wanted.dtype)) {
      return absl::StrFormat(
          "a pull never casts, so push with dtype=\"%s\" (cast_to in C++), or give the destination "
          "the pushed dtype",
          wanted.dtype == DType::kBF16  ? "bf16"
          : wanted.dtype == DType::kF16 ? "fp16"
                                        : "fp32");
    }
    if (IsFp8Weight(held.dtype) && IsCastable(wanted.dtype)) {
      return "a pull never dequantises, so leave it out of the push's fp8=, or pull it and its "
             "scales into an FP8 model";
    }
    if (IsCastable(held.dtype) && wanted.dtype == DType::kF8E4M3) {
      return "a pull never quantises, so name it in the push's fp8=, which adds its scales";
    }
  }
  return "give the destination the pushed dtype and global shape";
}

std::optional<std::string> QuoteFirst(NameList names, bool (*test)(absl::string_view)) {
  const auto found = std::ranges::find_if(names, test);
  return found == names.end() ? std::nullopt : std::optional(Quote(*found));
}

bool IsPeftName(absl::string_view name) {
  return absl::StartsWith(Unwrapped(name), "base_model.model.") ||
         !AfterWord(name, "base_layer").empty();
}

std::optional<std::string> AdviseOnAdapters(NameList held, NameList missing) {
  const auto held_peft = QuoteFirst(held, IsPeftName);
  const auto wanted_peft = QuoteFirst(missing, IsPeftName);
  if (held_peft && !wanted_peft) {
    return absl::StrCat(
        "It has a PEFT model's names, such as ", *held_peft,
        ". Merge the adapters for the push: call merge_adapter(), push the names "
        "less 'base_model.model.' and '.base_layer', leaving out the lora_ "
        "tensors, and call unmerge_adapter(). Push any "
        "'X.modules_to_save.ADAPTER.weight' as 'X.weight', without its original_module");
  }
  if (wanted_peft && !held_peft) {
    return "The destination is a PEFT model, and the version is not. Pull into the plain model "
           "that merge_and_unload() or unload() gives, or push a PEFT model with the same adapters";
  }
  const auto held_lora = QuoteFirst(held, NamesLoraFactor);
  if (held_lora && std::ranges::all_of(held, NamesLoraFactor) &&
      !QuoteFirst(missing, NamesLoraFactor)) {
    return absl::StrCat("It has only LoRA adapters, such as ", *held_lora,
                        ". Merge them into their weights, and push those");
  }
  if (!held_lora && std::ranges::all_of(missing, NamesLoraFactor)) {
    return "It has no LoRA adapters. If they were merged into its weights, pull into a model "
           "without any; otherwise push them too";
  }
  return std::nullopt;
}

std::optional<std::string> AdviseOnParametrisation(NameList held, absl::string_view missing) {
  const std::string plain = Unwrapped(missing);
  const std::string parts =
      absl::StrCat(ModulePath(plain), "parametrizations.", LastWord(plain), ".");
  const auto is_part = [&](absl::string_view name) { return ModulePath(Unwrapped(name)) == parts; };
  if (std::ranges::none_of(held, is_part)) return std::nullopt;
  return absl::StrCat("It has only the parts of that, under ", Quote(parts),
                      ". Merge them for the push: give it the module's attribute, which is the "
                      "weight that they compute");
}

bool IsOneExpert(absl::string_view name) {
  const absl::string_view rest = AfterWord(name, "experts");
  return !rest.empty() && absl::ascii_isdigit(rest.front());
}

bool IsFusedExperts(absl::string_view name) {
  return !AfterWord(name, "experts").empty() && !IsOneExpert(Unwrapped(name));
}

std::optional<std::string> AdviseOnExperts(NameList held, NameList missing) {
  const auto single = QuoteFirst(held, IsOneExpert);
  const auto fused = QuoteFirst(held, IsFusedExperts);
  if (single && !fused && QuoteFirst(missing, IsFusedExperts)) {
    return absl::StrCat("It has each expert by itself, such as ", *single,
                        ", and the destination has them fused. Pull into the views that "
                        "rdmad.split_experts makes of each fused tensor");
  }
  if (fused && !single && QuoteFirst(missing, IsOneExpert)) {
    return absl::StrCat("It has its experts fused, such as ", *fused,
                        ", and the destination has each by itself. Push the views that "
                        "rdmad.split_experts makes of each fused tensor");
  }
  return std::nullopt;
}

bool DifferByATypo(absl::string_view a, absl::string_view b) {
  while (!a.empty() && !b.empty() && a.front() == b.front()) a = a.substr(1), b = b.substr(1);
  while (!a.empty() && !b.empty() && a.back() == b.back()) a.remove_suffix(1), b.remove_suffix(1);
  return std::max(a.size(), b.size()) <= kMaxTypoBytes;
}

std::string QuoteSome(NameList names) {
  std::vector<std::string> quoted(names.size());
  for (size_t i = 0; i < std::min(names.size(), kNamesListed); ++i) quoted[i] = Quote(names[i]);
  return ListSome(quoted, kNamesListed);
}

std::string SuggestNames(NameList held, absl::string_view missing) {
  const std::string wanted = "." + Unwrapped(missing);
  std::vector<absl::string_view> prefixed;
  std::vector<absl::string_view> mistyped;
  for (const absl::string_view name : held) {
    const std::string plain = "." + Unwrapped(name);
    if (absl::EndsWith(plain, wanted) || absl::EndsWith(wanted, plain)) {
      prefixed.push_back(name);
    } else if (DifferByATypo(plain, wanted)) {
      mistyped.push_back(name);
    }
  }
  const NameList near = prefixed.empty() ? mistyped : prefixed;
  return near.empty() ? absl::StrCat("It has ", QuoteSome(held))
                      : absl::StrCat("Did you mean ", QuoteSome(near), "?");
}

}  // namespace

absl::Status ExplainWrongType(const TensorSpec& held, const TensorSpec& wanted) {
  return InvalidArgument("tensor %s is %s, but it was asked for as %s; %s", Quote(wanted.name),
                         held.DescribeType(), wanted.DescribeType(), AdviseOnType(held, wanted));
}

absl::Status ExplainUntied(absl::string_view wanted, absl::string_view held) {
  return NotFound(
      "it has no tensor %s, and its %s shows that the weight is not its tied twin's. Push the "
      "weight that the module computes with under that name, and untie the destination",
      Quote(wanted), Quote(held));
}

absl::Status ExplainMissing(const Manifest& manifest, absl::Span<const absl::string_view> missing) {
  std::vector<absl::string_view> held;
  held.reserve(manifest.tensors().size() + manifest.aliases().size());
  for (const Manifest::Tensor& tensor : manifest.tensors()) held.emplace_back(tensor.spec->name);
  for (const auto& [alias, target] : manifest.aliases()) held.emplace_back(alias);

  std::optional<std::string> advice = AdviseOnAdapters(held, missing);
  if (!advice) advice = AdviseOnParametrisation(held, missing.front());
  if (!advice) advice = AdviseOnExperts(held, missing);
  if (!advice) advice = SuggestNames(held, missing.front());
  return NotFound("it has no tensor %s. %s", QuoteSome(missing), *advice);
}

}  // namespace rdmad::plan
