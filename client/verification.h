#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/connection.h"
#include "client/local_shards.h"

namespace rdmad::internal {

// Has the version's holders hash what a v1::Layout wants.
absl::StatusOr<v1::Digests> AskForDigests(Connection& daemon, const v1::VersionQuery& query,
                                          const std::string& layout);

// The names that differ from the version, or that it lacks, each once and in the order given.
absl::StatusOr<std::vector<std::string>> FindDifferences(Connection& daemon,
                                                         const v1::VersionQuery& query,
                                                         const std::vector<LocalShard>& shards);

}  // namespace rdmad::internal
