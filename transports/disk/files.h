#pragma once

// File operations in the store, with errors that name the path and the Problem. All of them block.
// Nothing is mapped, so a file that shrinks or a disk that fills cannot raise SIGBUS.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace rdmad::disk {

using Path = std::filesystem::path;

class File {
 public:
  // Replaces any file of that name.
  static absl::StatusOr<File> Create(const Path& path);

  // Returns NOT_FOUND if there is no such file.
  static absl::StatusOr<File> Open(const Path& path);

  const Path& path() const { return path_; }

  absl::Status Append(std::span<const std::byte> bytes);

  // Makes what was appended durable. Network file systems report a full disk only here.
  absl::Status Sync();

  // Thread-safe. DATA_LOSS if the file ends early.
  absl::Status ReadAt(uint64_t offset_bytes, std::span<std::byte> into) const;

  absl::StatusOr<std::string> ReadAll(uint64_t max_bytes) const;

 private:
  File(Path path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}

  Path path_;
  UniqueFd fd_;
  uint64_t size_bytes_ = 0;
  uint64_t flushing_bytes_ = 0;
};

// Makes `folder` and its parents, durably.
absl::Status MakeFolders(const Path& folder);

// Atomic and durable. NOT_FOUND if there is no `from`.
absl::Status Rename(const Path& from, const Path& to);

// Goes by the modification time. Returns false if that cannot be read.
bool IsOlderThan(const Path& path, std::chrono::seconds age);

// Sorted. A folder that does not exist is empty.
absl::StatusOr<std::vector<std::string>> ListNames(const Path& folder);

}  // namespace rdmad::disk
