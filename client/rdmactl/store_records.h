#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::ctl {

// A version's folder from the store has records of its ranks, and of the files that each wrote.
// Fails if such a file is not among `files`. Otherwise returns the ranks, counted from 1, that
// wrote no file. For a folder without records, the result is empty.
absl::StatusOr<std::set<int>> CheckStoreRecords(const std::filesystem::path& folder,
                                                const std::set<std::string>& files);

}  // namespace rdmad::ctl
