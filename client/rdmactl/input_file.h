#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "common/mapping.h"

namespace rdmad::ctl {

// Maps a regular file, read-only. It follows symbolic links.
absl::StatusOr<Mapping> MapFile(const std::filesystem::path& path);

}  // namespace rdmad::ctl
