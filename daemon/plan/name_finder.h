#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "daemon/plan/manifest.h"

namespace rdmad::plan {

// One of a version's names, which may be an alias, and its tensor's index in the manifest.
struct HeldName {
  absl::string_view name;
  uint32_t tensor;
};

// Looks up a version's names, ignoring wrappers' prefixes. Construction reads every name.
class NameFinder {
 public:
  explicit NameFinder(const Manifest& manifest);

  // Returns the name that equals `wanted` once both are unwrapped. It is an error if names of
  // several tensors do.
  absl::StatusOr<std::optional<HeldName>> Find(absl::string_view wanted) const;

 private:
  struct Candidates {
    HeldName first;
    std::optional<absl::string_view> rival;  // The name of another tensor.
  };

  void Add(HeldName held);

  absl::flat_hash_map<std::string, Candidates> by_unwrapped_;
};

}  // namespace rdmad::plan
