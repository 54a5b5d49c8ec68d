#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::ctl {

// Where the folder is a version's from the store, its records say how many ranks there were, and
// which files each wrote. This refuses it if one of those is not among `files`, and otherwise gives
// the ranks, counted from 1, that wrote none. A folder without records gives none.
absl::StatusOr<std::set<int>> CheckStoreRecords(const std::filesystem::path& folder,
                                                const std::set<std::string>& files);

}  // namespace rdmad::ctl
