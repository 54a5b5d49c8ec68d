#pragma once

// Keys of the store with their values, as a mirror keeps them or a scan finds them.

#include <cstdint>
#include <map>
#include <memory>
#include <ranges>
#include <string>

namespace rdmad::catalog {

struct StoredValue {
  std::string value;
  uint64_t revision = 0;  // Of its last change.
};

using Entries = std::map<std::string, StoredValue>;

// The first key after all keys that start with `prefix`. The prefix must not end in '\xff'.
inline std::string EndOf(std::string prefix) {
  ++prefix.back();
  return prefix;
}

// The entries of a map whose keys start with `prefix`.
template <typename Map>
auto Under(Map& entries, const std::string& prefix) {
  return std::ranges::subrange(entries.lower_bound(prefix), entries.lower_bound(EndOf(prefix)));
}

// Returns null if there is no value, or if it does not parse.
template <typename Message>
std::shared_ptr<Message> Decode(const std::string* value) {
  auto message = std::make_shared<Message>();
  return value != nullptr && message->ParseFromString(*value) ? message : nullptr;
}

}  // namespace rdmad::catalog
