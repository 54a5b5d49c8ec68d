#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/planner/manifest.h"

namespace rdmad {

// For each wanted shard, its tensor's index in the manifest, or nothing if it is skipped.
using Matches = std::vector<std::optional<uint32_t>>;

// A name that is missing, or that has another dtype or shape there, is an error that suggests what
// was meant. So is an FP8 weight without its scales.
absl::StatusOr<Matches> MatchTensors(const Manifest& manifest, const Layout& wants);

}  // namespace rdmad
