#pragma once

// The settings that tune the verbs transport for a fabric. Their defaults come from NCCL's
// equivalent settings.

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

// Records the origin of each tuning setting in `given`, and fills in the rest from NCCL's settings.
// A bad NCCL setting is only a finding, never an error, since it belongs to another program.
void CompleteTuning(const std::map<std::string, GivenValue>& given, verbs::Tuning& tuning);

}  // namespace rdmad::config
