#include "daemon/catalog/keys.h"

#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace rdmad::catalog {
namespace {

// Only the model's name may hold more slashes.
ModelKey ParseModel(absl::string_view text) {
  std::pair<std::string, std::string> names = absl::StrSplit(text, absl::MaxSplits('/', 1));
  return {std::move(names.first), std::move(names.second)};
}

template <typename Key>
Key ParseModelAndNode(absl::string_view text) {
  const size_t slash = text.rfind('/');
  return {ParseModel(text.substr(0, slash)), std::string(text.substr(slash + 1))};
}

}  // namespace

std::string FormatKey(const MemberKey& key) { return absl::StrCat("node/", key.node); }

std::string FormatKey(const ModelKey& key) {
  if (key.group.empty()) return absl::StrCat("model/", key.name_space, "/", key.model);
  return absl::StrCat("group/", key.name_space, "/", key.group, "/", key.model);
}

std::string FormatKey(const HoldingKey& key) {
  return absl::StrCat("holding/", key.model.name_space, "/", key.model.model, "/", key.node);
}

std::string FormatKey(const RosterKey& key) {
  return absl::StrCat("roster/", key.model.name_space, "/", key.model.model, "/", key.node);
}

std::string FormatKey(const PartKey& key) {
  return absl::StrCat("part/", key.model.name_space, "/", key.model.model, "/", key.part);
}

std::variant<std::monostate, MemberKey, ModelKey, PartKey, HoldingKey, RosterKey> ParseKey(
    absl::string_view key) {
  if (absl::ConsumePrefix(&key, "node/")) return MemberKey{std::string(key)};
  if (absl::ConsumePrefix(&key, "model/")) return ParseModel(key);
  if (absl::ConsumePrefix(&key, "group/")) {
    const std::vector<std::string> names = absl::StrSplit(key, absl::MaxSplits('/', 2));
    if (names.size() != 3 || names[1].empty()) return {};
    return ModelKey{.name_space = names[0], .model = names[2], .group = names[1]};
  }
  if (absl::ConsumePrefix(&key, "holding/")) return ParseModelAndNode<HoldingKey>(key);
  if (absl::ConsumePrefix(&key, "roster/")) return ParseModelAndNode<RosterKey>(key);
  uint64_t part = 0;
  if (absl::ConsumePrefix(&key, "part/") &&
      absl::SimpleAtoi(key.substr(key.rfind('/') + 1), &part)) {
    return PartKey{ParseModel(key.substr(0, key.rfind('/'))), part};
  }
  return {};
}

}  // namespace rdmad::catalog
