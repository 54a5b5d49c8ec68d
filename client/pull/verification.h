#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/session/connection.h"
#include "client/tensors/local_shards.h"

namespace rdmad::pull {

// Asks the nodes that hold the version to hash the boxes in `layout`, a serialised v1::Layout.
absl::StatusOr<v1::Digests> AskForDigests(session::Connection& daemon,
                                          const v1::VersionQuery& query, const std::string& layout);

// Returns the names that differ from the version or that it lacks, once each, in the order given.
absl::StatusOr<std::vector<std::string>> FindDifferences(
    session::Connection& daemon, const v1::VersionQuery& query,
    const std::vector<tensors::LocalShard>& shards);

}  // namespace rdmad::pull
