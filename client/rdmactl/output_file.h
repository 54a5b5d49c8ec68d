#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/mapping.h"
#include "common/unique_fd.h"

namespace rdmad::ctl {

// A file that is written through a mapping, and appears under its name complete or not at all.
// Where the file system allows, not even a kill leaves a temporary file behind.
class OutputFile {
 public:
  // Creates the folder if needed. Reserves the space now, so a full disk is an error, not SIGBUS.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::filesystem::path& path,
                                                            uint64_t size_bytes);

  // Like Create, for contents that are already known.
  static absl::StatusOr<std::unique_ptr<OutputFile>> CreateWith(const std::filesystem::path& path,
                                                                absl::string_view contents);

  // Discards the file unless it was published. The folder stays: other ranks may be writing there.
  ~OutputFile();

  std::byte* data() const { return mapping_.data(); }

  // Ends the writing, and makes the contents durable. That is the slow part of Publish.
  absl::Status Flush();

  // Flushes, then replaces whatever had the name. A symbolic link is replaced, not followed.
  absl::Status Publish();

 private:
  explicit OutputFile(const std::filesystem::path& path);
  absl::Status Open(uint64_t size_bytes);

  const std::filesystem::path path_;
  const std::filesystem::path temporary_;
  bool named_ = false;  // Whether the file exists as `temporary_`.
  UniqueFd fd_;
  Mapping mapping_;
};

}  // namespace rdmad::ctl
