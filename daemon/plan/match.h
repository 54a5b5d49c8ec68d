#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/plan/manifest.h"

namespace rdmad::plan {

// For each wanted shard, its tensor's index in the manifest, or nothing if it is skipped.
using Matches = std::vector<std::optional<uint32_t>>;

// What a reader gets of a version. The names point into the manifest and the reader's layout.
struct Matching {
  Matches tensors;
  std::vector<absl::string_view> held_names;  // For each wanted shard, the version's name for it.
  std::vector<uint32_t> borrowed;             // The shards that get the tensor of a tied name.
  std::vector<absl::string_view> unread;      // Every name of each tensor that no shard gets.
};

// Matches each wanted name to a tensor of the version. In order of preference: the same name; the
// only name that differs just by wrappers' prefixes; a name that the reader has tied to it.
//
// Returns an error, with the remedy, for anything that would leave the reader with weights other
// than the trainer's (CURRENT): a missing or ambiguous name, a different dtype or shape, an FP8
// weight without its scales, or a weight without its adapters.
absl::StatusOr<Matching> MatchTensors(const Manifest& manifest, const Layout& wants);

}  // namespace rdmad::plan
