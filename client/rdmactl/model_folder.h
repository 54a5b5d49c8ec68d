#pragma once

// Which of a folder's files are its model.

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/rdmactl/model_config.h"

namespace rdmad::ctl {

// From a file's name to the tensors that an index puts in it, if there is an index.
using Selection = std::map<std::string, std::set<std::string>>;

struct ModelFiles {
  Selection selection;
  std::vector<std::string> unused;  // The folder's other safetensors files.
};

// Whether a loader that is given the file's folder would take that file for all of the weights.
bool IsWholeModelFile(const std::filesystem::path& path);

// Reads a file such as model.safetensors.index.json.
absl::StatusOr<Selection> ReadIndex(const std::filesystem::path& path);

// The files that the folder's index lists, or else model.safetensors, or else every safetensors
// file. It never guesses (CURRENT): two candidate models are an error that says how to choose, and
// so is a file that the names of the others show to be missing.
absl::StatusOr<ModelFiles> FindModelFiles(const std::filesystem::path& folder);

// The folder's configuration, unless the selected weights are not in the form that it describes.
absl::StatusOr<ConfigFiles> FindConfigFiles(const std::filesystem::path& folder,
                                            const Selection& selection);

}  // namespace rdmad::ctl
