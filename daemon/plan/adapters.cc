#include "daemon/plan/adapters.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/tensor_names.h"

namespace rdmad::plan {
namespace {

// PEFT and Megatron-Bridge move an adapted layer into a submodule with one of these names. Every
// sibling of that submodule is an adapter.
constexpr auto kFrozenLayerWords =
    std::to_array<absl::string_view>({"base_layer", "original_module", "to_wrap"});

// Where a module that has LoRA's factors may keep its weight, as loralib's and LitGPT's do.
constexpr auto kInnerLayers =
    std::to_array<absl::string_view>({"linear.", "conv.", "embedding.", "base."});

bool IsLoraFactorWord(absl::string_view word) {
  const auto ends = [&](const char* end) { return absl::EndsWithIgnoreCase(word, end); };
  return absl::StartsWithIgnoreCase(word, "lora_") &&
         (ends("_a") || ends("_b") || ends("_up") || ends("_down"));
}

// torch's parametrizations rename a weight to "x.parametrizations.weight.original" (or "original0",
// "original1", ...). The parametrization's own tensors are its siblings.
bool IsOriginal(absl::string_view name) {
  return absl::StartsWith(LastWord(name), "original") &&
         !AfterWord(name, "parametrizations").empty();
}

bool IsInFrozenLayer(absl::string_view name) {
  return IsOriginal(name) || std::ranges::any_of(kFrozenLayerWords, [&](absl::string_view word) {
           return !AfterWord(name, word).empty();
         });
}

// The weights that a reader wants, by the unwrapped paths at which their adapters would be.
class WantedWeights {
 public:
  explicit WantedWeights(const Layout& wants) {
    for (const Layout::Shard& want : wants.shards) {
      if (LastWord(want.tensor.name) != "bias") Add(want.tensor.name);
    }
  }

  // The weight that `name` adapts, or null.
  const std::string* FindAdaptedBy(absl::string_view name) const {
    const std::string plain = Unwrapped(name);
    for (const absl::string_view word : absl::StrSplit(plain, '.')) {
      const absl::string_view path(plain.data(), word.data() - plain.data());
      const std::string* weight = IsFrozen(plain, word) ? nullptr : Look(frozen_, path);
      if (weight == nullptr && HasAdapterMark(word)) weight = FindBeside(path, word);
      if (weight != nullptr) return weight;
    }
    return nullptr;
  }

 private:
  using Index = absl::flat_hash_map<std::string, const std::string*>;

  static const std::string* Look(const Index& index, absl::string_view key) {
    const auto found = index.find(key);
    return found == index.end() ? nullptr : found->second;
  }

  // Whether `word`, a component of `name`, denotes the adapted layer or weight itself.
  static bool IsFrozen(absl::string_view name, absl::string_view word) {
    return std::ranges::count(kFrozenLayerWords, word) > 0 ||
           (word == LastWord(name) && IsOriginal(name));
  }

  void Add(const std::string& name) {
    const std::string plain = Unwrapped(name);
    by_name_.emplace(plain, &name);
    if (!NamesLoraFactor(plain)) by_module_.emplace(ModulePath(plain), &name);
    for (const absl::string_view word : absl::StrSplit(plain, '.')) {
      if (IsFrozen(plain, word))
        frozen_.emplace(plain.substr(0, word.data() - plain.data()), &name);
    }
  }

  const std::string* FindBeside(absl::string_view path, absl::string_view word) const {
    // "weight0" is the first of a group of experts, in Transformer Engine.
    std::vector<std::string> names = {absl::StrCat(path, "weight"), absl::StrCat(path, "weight0")};
    if (const size_t mark = word.find("_lora"); mark != absl::string_view::npos) {
      for (const char* end : {"", ".weight", "_weight"}) {  // As for "q_proj_lora_A".
        names.push_back(absl::StrCat(path, word.substr(0, mark), end));
      }
    }
    if (IsLoraFactorWord(word)) {
      for (const absl::string_view layer : kInnerLayers) {
        names.push_back(absl::StrCat(path, layer, "weight"));
      }
    }
    for (const std::string& name : names) {
      if (const std::string* weight = Look(by_name_, name)) return weight;
    }
    // Fused experts' weights have other names: "gate_proj" is the sibling of "lora_gate_a".
    return IsLoraFactorWord(word) ? Look(by_module_, path) : nullptr;
  }

  Index by_name_;
  Index by_module_;
  Index frozen_;  // By the path of the module that holds the frozen layer.
};

}  // namespace

bool NamesLoraFactor(absl::string_view name) {
  const std::vector<absl::string_view> words = absl::StrSplit(name, '.');
  return std::ranges::any_of(words, IsLoraFactorWord);
}

absl::Status CheckAdaptersAreRead(const Layout& wants, absl::Span<const absl::string_view> unread) {
  const auto is_frozen = [](const Layout::Shard& want) {
    return IsInFrozenLayer(want.tensor.name);
  };
  if (unread.empty() || (std::ranges::none_of(unread, HasAdapterMark) &&
                         std::ranges::none_of(wants.shards, is_frozen))) {
    return absl::OkStatus();
  }
  const WantedWeights weights(wants);
  for (const absl::string_view name : unread) {
    const std::string* weight = weights.FindAdaptedBy(name);
    if (weight == nullptr) continue;
    return InvalidArgument(
        "tensor %s has the adapter %s, which the destination lacks, so it may not compute as the "
        "trainer does. Merge the adapters into their weights and push only those, or pull the "
        "adapters too. To leave that one out, pull with strict off",
        Quote(*weight), Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace rdmad::plan
