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

// Maps a file's name, which is one of the three above, to its text.
using ConfigFiles = std::map<std::string, std::string>;

// Reads the configuration files of a model, or of an adapter, that the folder has. They are not
// parsed, because transformers accepts more than JSON does, such as Mamba's `Infinity`.
absl::StatusOr<ConfigFiles> ReadConfigFiles(const std::filesystem::path& folder, bool adapter);

// Moves the configuration files out of a version's metadata. If there is an adapter's file, returns
// only that, because a config.json would make transformers look for the base model in the folder.
ConfigFiles TakeConfigFiles(std::map<std::string, std::string>& metadata);

}  // namespace rdmad::ctl
