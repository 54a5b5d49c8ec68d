#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/session/connection.h"
#include "client/tensors/local_shards.h"

namespace rdmad::pull {

// Has the version's holders hash what a v1::Layout wants.
absl::StatusOr<v1::Digests> AskForDigests(session::Connection& daemon,
                                          const v1::VersionQuery& query, const std::string& layout);

// The names that differ from the version, or that it lacks, each once and in the order given.
absl::StatusOr<std::vector<std::string>> FindDifferences(
    session::Connection& daemon, const v1::VersionQuery& query,
    const std::vector<tensors::LocalShard>& shards);

}  // namespace rdmad::pull
