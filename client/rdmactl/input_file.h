#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/mapping.h"

namespace rdmad::ctl {

// Maps a regular file, read-only. It follows symbolic links.
absl::StatusOr<Mapping> MapFile(const std::filesystem::path& path);

inline absl::string_view TextOf(const Mapping& file) {
  return {reinterpret_cast<const char*>(file.data()), file.size_bytes()};
}

}  // namespace rdmad::ctl
