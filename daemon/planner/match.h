#pragma once

#include <cstdint>
#include <vector>

#include "daemon/planner/manifest.h"

namespace rdmad {

// Returns, for each wanted shard, its tensor's index in the manifest. A name that is missing, or
// that has another dtype or shape there, is an error that suggests what was meant.
absl::StatusOr<std::vector<uint32_t>> MatchTensors(const Manifest& manifest, const Layout& wants);

}  // namespace rdmad
