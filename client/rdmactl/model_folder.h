#pragma once

// Which of a folder's files are its model.

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmad::ctl {

// From a file's name to the tensors that an index puts in it, if there is an index.
using Selection = std::map<std::string, std::set<std::string>>;

struct ModelFiles {
  Selection selection;
  std::vector<std::string> unused;  // The folder's other safetensors files.
};

// Reads a file such as model.safetensors.index.json.
absl::StatusOr<Selection> ReadIndex(const std::filesystem::path& path);

// The files that the folder's index lists, or else model.safetensors, or else every safetensors
// file. It never guesses (CURRENT): two candidate models are an error that says how to choose, and
// so is a file that the names of the others show to be missing.
absl::StatusOr<ModelFiles> FindModelFiles(const std::filesystem::path& folder);

}  // namespace rdmad::ctl
