#include "daemon/catalog/keys.h"

#include <utility>
#include <vector>

#include "absl/strings/match.h"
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

// No name contains "//", so this cannot be mistaken for part of one.
constexpr absl::string_view kTopicEnd = "//";

std::string OfModel(absl::string_view kind, const ModelKey& key) {
  return absl::StrCat(kind, key.name_space, "/", key.model, kTopicEnd);
}

std::string OfGroup(absl::string_view kind, const ModelKey& key) {
  return absl::StrCat(kind, key.name_space, "/", key.group, "/", key.model, kTopicEnd);
}

}  // namespace

std::string GroupTopic(const ModelKey& group) { return OfGroup(kGroupTopics, group); }
std::string HoldingTopic(const ModelKey& model) { return OfModel(kHoldingTopics, model); }
std::string PartTopic(const ModelKey& model) { return OfModel(kPartTopics, model); }
std::string VoteTopic(const ModelKey& group) { return OfGroup("~vote/", group); }

std::string TopicOf(absl::string_view key) {
  if (key.empty() || key.front() != kTopicMark) return "";
  const size_t end = key.find(kTopicEnd);
  return std::string(end == absl::string_view::npos ? key : key.substr(0, end + kTopicEnd.size()));
}

std::string FormatKey(const MemberKey& key) { return absl::StrCat("node/", key.node); }

std::string FormatKey(const ModelKey& key) {
  if (key.group.empty()) return absl::StrCat("model/", key.name_space, "/", key.model);
  return GroupTopic(key) + "record";
}

std::string FormatKey(const HoldingKey& key) { return HoldingTopic(key.model) + key.node; }

std::string FormatKey(const RosterKey& key) {
  return absl::StrCat("roster/", key.model.name_space, "/", key.model.model, "/", key.node);
}

std::string FormatKey(const PartKey& key) { return absl::StrCat(PartTopic(key.model), key.part); }

std::string FormatKey(const VoteKey& key) {
  return absl::StrCat(VoteTopic(key.group), key.subscription);
}

std::variant<std::monostate, MemberKey, ModelKey, PartKey, HoldingKey, RosterKey> ParseKey(
    absl::string_view key) {
  if (absl::ConsumePrefix(&key, "node/")) return MemberKey{std::string(key)};
  if (absl::ConsumePrefix(&key, "model/")) return ParseModel(key);
  if (absl::ConsumePrefix(&key, "roster/")) {
    const size_t slash = key.rfind('/');
    return RosterKey{ParseModel(key.substr(0, slash)), std::string(key.substr(slash + 1))};
  }
  const size_t end = key.find(kTopicEnd);
  if (end == absl::string_view::npos) return {};
  absl::string_view topic = key.substr(0, end);
  const absl::string_view name = key.substr(end + kTopicEnd.size());
  if (absl::ConsumePrefix(&topic, kGroupTopics)) {
    const std::vector<std::string> names = absl::StrSplit(topic, absl::MaxSplits('/', 2));
    if (names.size() != 3) return {};
    return ModelKey{.name_space = names[0], .model = names[2], .group = names[1]};
  }
  if (absl::ConsumePrefix(&topic, kHoldingTopics) && absl::StrContains(topic, '/')) {
    return HoldingKey{ParseModel(topic), std::string(name)};
  }
  uint64_t part = 0;
  if (absl::ConsumePrefix(&topic, kPartTopics) && absl::StrContains(topic, '/') &&
      absl::SimpleAtoi(name, &part)) {
    return PartKey{ParseModel(topic), part};
  }
  return {};
}

}  // namespace rdmad::catalog
