#pragma once

// The keys of the key-value store. peer.proto describes the values, and defines topics.

#include <cstdint>
#include <string>
#include <variant>

#include "daemon/catalog/model_record.h"

namespace rdmad::catalog {

struct MemberKey {
  std::string node;
};

struct HoldingKey {
  ModelKey model;
  std::string node;
};
struct RosterKey {
  ModelKey model;
  std::string node;
};
struct PartKey {
  ModelKey model;
  uint64_t part = 0;
};
struct VoteKey {
  ModelKey group;
  uint64_t subscription = 0;
};

// Every key that is in a topic starts with this, which sorts after the shared keys.
inline constexpr char kTopicMark = '~';

// The prefix of all topics of each kind.
inline constexpr absl::string_view kGroupTopics = "~group/";
inline constexpr absl::string_view kHoldingTopics = "~holding/";
inline constexpr absl::string_view kPartTopics = "~part/";

std::string GroupTopic(const ModelKey& group);
std::string HoldingTopic(const ModelKey& model);
std::string PartTopic(const ModelKey& model);
std::string VoteTopic(const ModelKey& group);

// Empty for a shared key.
std::string TopicOf(absl::string_view key);

std::string FormatKey(const MemberKey& key);
std::string FormatKey(const HoldingKey& key);
std::string FormatKey(const RosterKey& key);
std::string FormatKey(const ModelKey& key);
std::string FormatKey(const PartKey& key);
std::string FormatKey(const VoteKey& key);

// Any key in a group's topic parses as the group's ModelKey. A vote, or a key that this release
// does not know, parses as std::monostate.
std::variant<std::monostate, MemberKey, ModelKey, PartKey, HoldingKey, RosterKey> ParseKey(
    absl::string_view key);

}  // namespace rdmad::catalog
