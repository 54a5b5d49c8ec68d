#pragma once

// Where things lie in the key-value store. peer.proto describes the values.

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

std::string FormatKey(const MemberKey& key);
std::string FormatKey(const HoldingKey& key);
std::string FormatKey(const RosterKey& key);
std::string FormatKey(const ModelKey& key);
std::string FormatKey(const PartKey& key);

// A key that this release does not know gives the first alternative.
std::variant<std::monostate, MemberKey, ModelKey, PartKey, HoldingKey, RosterKey> ParseKey(
    absl::string_view key);

}  // namespace rdmad::catalog
