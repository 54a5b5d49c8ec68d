#pragma once

// The settings that fit the verbs transport to a fabric. NCCL has the same, and supplies defaults.

#include <map>
#include <string>

#include "daemon/config/options.h"
#include "daemon/config/toml_file.h"

namespace rdmad::config {

absl::Status SetTrafficClass(const std::string& value, Options& options);
absl::Status SetServiceLevel(const std::string& value, Options& options);
absl::Status SetPartitionKey(const std::string& value, Options& options);
absl::Status SetQueuePairs(const std::string& value, Options& options);
absl::Status SetRelaxedOrdering(const std::string& value, Options& options);

// Notes where each of those that were `given` came from, and takes the others from NCCL's settings.
// Those are another program's, so a bad one is a finding, and never an error.
void CompleteTuning(const std::map<std::string, GivenValue>& given, verbs::Tuning& tuning);

}  // namespace rdmad::config
