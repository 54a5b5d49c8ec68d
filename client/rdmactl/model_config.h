#pragma once

// The files that tell a loader what a model's weights are. They travel in a version's metadata,
// each under its file's name.

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::ctl {

inline constexpr const char* kModelConfig = "config.json";
inline constexpr const char* kGenerationConfig = "generation_config.json";
inline constexpr const char* kAdapterConfig = "adapter_config.json";

// From a file's name, which is one of those three, to its text.
using ConfigFiles = std::map<std::string, std::string>;

// Reads those of a model's files, or of an adapter's, that the folder has. They are not parsed:
// transformers accepts more than JSON does, such as Mamba's `Infinity`.
absl::StatusOr<ConfigFiles> ReadConfigFiles(const std::filesystem::path& folder, bool adapter);

// Moves them out of a version's metadata. A version with an adapter's file is an adapter, and gives
// only that: a config.json would make transformers look for the base model in the same folder.
ConfigFiles TakeConfigFiles(std::map<std::string, std::string>& metadata);

}  // namespace rdmad::ctl
