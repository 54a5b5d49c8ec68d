#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "daemon/plan/manifest.h"

namespace rdmad::plan {

// The shards whose checksums a commit must compare, by rank.
std::map<int, std::vector<uint32_t>> ListReplicatedShards(const Manifest& manifest);

// `checksums` has one entry for each entry of ListReplicatedShards, in that order.
absl::Status CheckReplicasAgree(const Manifest& manifest,
                                const std::map<int, std::vector<uint64_t>>& checksums);

}  // namespace rdmad::plan
