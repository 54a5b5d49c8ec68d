#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/memory/quota.h"

namespace rdmad::config {

// Parsers for the settings that divide a node among jobs.

// "team-a=64GiB, team-a/policy=32GiB, *=16GiB"
absl::StatusOr<std::vector<memory::Quota>> ParseQuotas(const std::string& text);

// "100Gb/s", "100Gbps" or "2.5 GB/s", in bytes a second. Zero is no limit.
absl::StatusOr<double> ParseRate(const std::string& text);

}  // namespace rdmad::config
