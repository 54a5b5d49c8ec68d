#include "daemon/plan/match.h"

#include <algorithm>
#include <functional>
#include <string>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/plan/adapters.h"
#include "daemon/plan/mismatch.h"
#include "daemon/plan/name_finder.h"
#include "daemon/plan/scales.h"
#include "kernels/fp8_layout.h"
#include "kernels/tensor_names.h"

namespace rdmad::plan {
namespace {

// Matches in stages. Each stage sees only the shards that earlier stages left unmatched.
class Matcher {
 public:
  Matcher(const Manifest& manifest, const Layout& wants) : manifest_(manifest), wants_(wants) {}

  absl::StatusOr<Matching> Run() && {
    MatchExactly();
    if (!unmatched_.empty()) RDMAD_RETURN_IF_ERROR(MatchUnwrapped());
    if (!unmatched_.empty()) RDMAD_RETURN_IF_ERROR(BorrowFromTies());
    if (!unmatched_.empty()) BorrowForEmptyShards();
    if (!unmatched_.empty()) BorrowScales();
    RDMAD_RETURN_IF_ERROR(CheckTypes());
    RDMAD_RETURN_IF_ERROR(CheckNoneMissing());
    if (!wants_.only_compared) result_.unread = ListUnread();
    return std::move(result_);
  }

 private:
  const std::string& NameOf(uint32_t want) const { return wants_.shards[want].tensor.name; }
  HeldName HeldFor(uint32_t want) const {
    return {result_.held_names[want], *result_.tensors[want]};
  }

  // The same for all names that the reader has tied together.
  const std::string& TieOf(uint32_t want) const {
    const auto alias = wants_.aliases.find(NameOf(want));
    return alias == wants_.aliases.end() ? NameOf(want) : alias->second;
  }

  void Give(uint32_t want, HeldName held) {
    result_.tensors[want] = held.tensor;
    result_.held_names[want] = held.name;
  }

  void ForgetMatched() {
    std::erase_if(unmatched_, [&](uint32_t want) { return result_.tensors[want].has_value(); });
  }

  void MatchExactly() {
    result_.tensors.reserve(wants_.shards.size());
    result_.held_names.reserve(wants_.shards.size());
    for (uint32_t want = 0; want < wants_.shards.size(); ++want) {
      result_.held_names.emplace_back(NameOf(want));
      if (!result_.tensors.emplace_back(manifest_.Find(NameOf(want)))) unmatched_.push_back(want);
    }
  }

  absl::Status MatchUnwrapped() {
    const NameFinder finder(manifest_);
    absl::flat_hash_map<absl::string_view, uint32_t> takers;  // By the version's name.
    for (const uint32_t want : unmatched_) {
      RDMAD_ASSIGN_OR_RETURN(const std::optional<HeldName> held, finder.Find(NameOf(want)));
      if (!held) continue;
      Give(want, *held);
      takers.try_emplace(held->name, want);
    }
    ForgetMatched();

    // Two wanted names that match one tensor are ambiguous, unless they are tied. One of them has a
    // real submodule with a wrapper's name.
    for (uint32_t want = 0; !takers.empty() && want < wants_.shards.size(); ++want) {
      const auto taker = takers.find(result_.held_names[want]);
      if (taker == takers.end() || TieOf(taker->second) == TieOf(want)) continue;
      return InvalidArgument(
          "tensors %s and %s differ only by wrappers' prefixes, and its %s could be either; push "
          "both, or pull only one",
          Quote(NameOf(taker->second)), Quote(NameOf(want)), Quote(taker->first));
    }
    return absl::OkStatus();
  }

  // Gives each unmatched shard the tensor of the first matched shard with the same key. Shards for
  // which `key_of` returns nothing are left out.
  template <typename Key, typename KeyOf>
  void Borrow(KeyOf key_of) {
    absl::flat_hash_map<Key, uint32_t> lenders;
    for (uint32_t want = 0; want < wants_.shards.size(); ++want) {
      if (!result_.tensors[want]) continue;
      if (const std::optional<Key> key = key_of(want)) lenders.try_emplace(*key, want);
    }
    for (const uint32_t want : unmatched_) {
      const std::optional<Key> key = key_of(want);
      const auto lender = key ? lenders.find(*key) : lenders.end();
      if (lender == lenders.end()) continue;
      Give(want, HeldFor(lender->second));
      result_.borrowed.push_back(want);
    }
    ForgetMatched();
  }

  absl::Status BorrowFromTies() {
    if (wants_.aliases.empty()) return absl::OkStatus();
    const auto own_weights = FindOwnWeights();
    Borrow<absl::string_view>([&](uint32_t want) -> std::optional<absl::string_view> {
      if (own_weights.contains(NameOf(want))) return std::nullopt;
      return TieOf(want);
    });
    if (wants_.skip_missing) return absl::OkStatus();
    for (const uint32_t want : unmatched_) {
      if (const auto own = own_weights.find(NameOf(want)); own != own_weights.end()) {
        return ExplainUntied(own->first, own->second);
      }
    }
    return absl::OkStatus();
  }

  // A module that was wrapped, pruned or reparametrised for training has a weight of its own, under
  // a name such as "lm_head.0.weight" or "lm_head.weight_orig". Borrowing the tied weight would
  // then be wrong (CURRENT). Maps each tied weight that the version lacks to one such unread name,
  // if any.
  absl::flat_hash_map<absl::string_view, absl::string_view> FindOwnWeights() const {
    absl::flat_hash_set<absl::string_view> ties;
    for (uint32_t want = 0; want < wants_.shards.size(); ++want) {
      if (result_.tensors[want]) ties.insert(TieOf(want));
    }
    absl::flat_hash_map<std::string, absl::string_view> lacking;  // By module.
    for (const uint32_t want : unmatched_) {
      if (ties.contains(TieOf(want)) && LastWord(NameOf(want)) == "weight") {
        lacking.emplace(ModulePath(Unwrapped(NameOf(want))), NameOf(want));
      }
    }
    absl::flat_hash_map<absl::string_view, absl::string_view> found;
    if (lacking.empty()) return found;
    for (const absl::string_view held : ListUnread()) {
      const std::string plain = Unwrapped(held);
      const auto ends_with = std::bind_front(absl::EndsWith, plain);
      if (std::ranges::any_of(kScaleSuffixes, ends_with)) continue;
      // Try each module path that comes before the name's last "weight".
      const size_t weight = plain.rfind("weight");
      if (weight == std::string::npos) continue;
      for (size_t dot = plain.find('.'); dot < weight; dot = plain.find('.', dot + 1)) {
        const auto wanted = lacking.find(absl::string_view(plain).substr(0, dot + 1));
        if (wanted != lacking.end()) found.try_emplace(wanted->second, held);
      }
    }
    return found;
  }

  // A rank that holds no element of two tensors cannot see whether they are tied. If they are cut
  // alike they may be, and the rank writes nothing either way, so it may borrow. The ranks that do
  // hold elements check the tie.
  void BorrowForEmptyShards() {
    using Key = std::tuple<DType, Dims, Box>;
    absl::flat_hash_set<absl::string_view> partly_held;
    for (const uint32_t want : unmatched_) {
      if (wants_.shards[want].box.Elements() > 0) partly_held.insert(NameOf(want));
    }
    Borrow<Key>([&](uint32_t want) -> std::optional<Key> {
      const auto& [tensor, box, per_rank] = wants_.shards[want];
      if (box.Elements() > 0 || Box::Whole(tensor.shape).Elements() == 0 ||
          partly_held.contains(tensor.name)) {
        return std::nullopt;
      }
      return Key(tensor.dtype, tensor.shape, box);
    });
  }

  // An FP8 weight that is borrowed from a tied weight needs that weight's scales, whether or not
  // the scales are tied too.
  void BorrowScales() {
    absl::flat_hash_map<absl::string_view, absl::string_view> lenders;
    for (const uint32_t want : result_.borrowed) {
      if (IsFp8Weight(wants_.shards[want].tensor.dtype)) {
        lenders.emplace(NameOf(want), result_.held_names[want]);
      }
    }
    for (const uint32_t want : unmatched_) {
      for (const absl::string_view suffix : kScaleSuffixes) {
        absl::string_view weight = NameOf(want);
        if (!absl::ConsumeSuffix(&weight, suffix) || !lenders.contains(weight)) continue;
        if (const auto scales = manifest_.Find(absl::StrCat(lenders[weight], suffix))) {
          Give(want, {manifest_.tensors()[*scales].spec->name, *scales});
        }
      }
    }
    ForgetMatched();
  }

  absl::Status CheckTypes() const {
    for (uint32_t want = 0; want < wants_.shards.size(); ++want) {
      if (!result_.tensors[want]) continue;
      const TensorSpec& held = *manifest_.tensors()[*result_.tensors[want]].spec;
      const TensorSpec& wanted = wants_.shards[want].tensor;
      if (!held.SameTypeAs(wanted)) return ExplainWrongType(held, wanted);
    }
    return absl::OkStatus();
  }

  absl::Status CheckNoneMissing() const {
    // Even with skip_missing, skipping every shard would serve stale weights with no error.
    if (unmatched_.empty() || (wants_.skip_missing && unmatched_.size() < wants_.shards.size())) {
      return absl::OkStatus();
    }
    std::vector<absl::string_view> missing;
    for (const uint32_t want : unmatched_) {
      if (missing.empty() || missing.back() != NameOf(want)) missing.emplace_back(NameOf(want));
    }
    return ExplainMissing(manifest_, missing);
  }

  std::vector<absl::string_view> ListUnread() const {
    std::vector<bool> is_read(manifest_.tensors().size());
    for (const std::optional<uint32_t>& tensor : result_.tensors) {
      if (tensor) is_read[*tensor] = true;
    }
    std::vector<absl::string_view> unread;
    for (size_t i = 0; i < is_read.size(); ++i) {
      if (!is_read[i]) unread.emplace_back(manifest_.tensors()[i].spec->name);
    }
    for (const auto& [alias, target] : manifest_.aliases()) {
      if (!is_read[*manifest_.Find(alias)]) unread.emplace_back(alias);
    }
    return unread;
  }

  const Manifest& manifest_;
  const Layout& wants_;
  Matching result_;
  std::vector<uint32_t> unmatched_;
};

}  // namespace

absl::StatusOr<Matching> MatchTensors(const Manifest& manifest, const Layout& wants) {
  RDMAD_ASSIGN_OR_RETURN(Matching matching, Matcher(manifest, wants).Run());
  RDMAD_RETURN_IF_ERROR(CheckScalesAreWanted(manifest, wants, matching));
  if (!wants.skip_missing) RDMAD_RETURN_IF_ERROR(CheckAdaptersAreRead(wants, matching.unread));
  return matching;
}

}  // namespace rdmad::plan
