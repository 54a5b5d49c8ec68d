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

// Finds a version's names whatever wrappers' words they have. Making one reads every name.
class NameFinder {
 public:
  explicit NameFinder(const Manifest& manifest);

  // The name that equals `wanted` once both are unwrapped. If the names of several tensors do, that
  // is an error.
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
