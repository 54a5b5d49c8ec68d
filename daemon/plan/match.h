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

// Gives each wanted name the first of these that the version has: that name; the one name that
// differs only by wrappers' words; a name that the reader has tied to it.
//
// Whatever would leave the reader with other weights than the trainer's is an error that names the
// remedy (CURRENT): a name that is missing or ambiguous, another dtype or shape, an FP8 weight
// without its scales, and a weight without its adapters.
absl::StatusOr<Matching> MatchTensors(const Manifest& manifest, const Layout& wants);

}  // namespace rdmad::plan
