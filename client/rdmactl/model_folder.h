#pragma once

// Decides which of a folder's files make up its model.

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/rdmactl/model_config.h"

namespace rdmad::ctl {

// Maps each file's name to the tensors that the index assigns to it. With no index, the sets are
// empty.
using Selection = std::map<std::string, std::set<std::string>>;

struct ModelFiles {
  Selection selection;
  std::vector<std::string> unused;  // The folder's other safetensors files.
};

// Returns whether a loader, given the file's folder, would take this file for the whole model.
bool IsWholeModelFile(const std::filesystem::path& path);

// Reads a file such as model.safetensors.index.json.
absl::StatusOr<Selection> ReadIndex(const std::filesystem::path& path);

// Selects the files that the folder's index lists, or else model.safetensors, or else every
// safetensors file. It never guesses (CURRENT). Two candidate models are an error that says how to
// choose. A file that the other files' names show to be missing is an error too.
absl::StatusOr<ModelFiles> FindModelFiles(const std::filesystem::path& folder);

// Returns the folder's configuration files, or none if they do not describe the selected weights.
absl::StatusOr<ConfigFiles> FindConfigFiles(const std::filesystem::path& folder,
                                            const Selection& selection);

}  // namespace rdmad::ctl
