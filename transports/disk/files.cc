#include "transports/disk/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"
#include "transports/finding.h"

namespace rdmad::disk {
namespace {

// Writeback starts after each this many bytes, so that the disk works while the rest is copied.
constexpr uint64_t kFlushBytes = 16 * kMiB;

absl::Status Failed(int error_number, const char* doing, const Path& path) {
  return ErrnoError(error_number,
                    absl::StrCat("cannot ", doing, " '", Printable(path.string()), "'"));
}

// A lack of descriptors is not the store's fault, so the store's findings would mislead.
absl::Status LacksDescriptors(const absl::Status& error) {
  return WithAdvice(error, "Close clients, or raise the daemon's limit of file descriptors");
}

absl::Status WriteFailed(int error_number, const char* doing, const Path& path) {
  if (error_number == EMFILE || error_number == ENFILE)
    return LacksDescriptors(Failed(error_number, doing, path));
  const bool full = error_number == ENOSPC || error_number == EDQUOT || error_number == EFBIG;
  return Diagnose(full ? Problem::kStoreFull : Problem::kStoreUnwritable,
                  Failed(error_number, doing, path));
}

absl::Status ReadFailed(int error_number, const Path& path) {
  if (error_number == EMFILE || error_number == ENFILE)
    return LacksDescriptors(Failed(error_number, "read", path));
  return Diagnose(error_number == EIO ? Problem::kStoreDamaged : Problem::kStoreNotShared,
                  Failed(error_number, "read", path));
}

absl::Status SyncFolder(const Path& folder) {
  const UniqueFd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network and FUSE file systems cannot sync a folder, and do not need to.
  if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL || errno == ENOTSUP)) {
    return absl::OkStatus();
  }
  return WriteFailed(errno, "sync", folder);
}

}  // namespace

absl::StatusOr<File> File::Create(const Path& path) {
  constexpr mode_t kMode = 0666;
  unlink(path.c_str());
  UniqueFd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kMode));
  if (!fd.valid()) return WriteFailed(errno, "create", path);
  return File(path, std::move(fd));
}

absl::StatusOr<File> File::Open(const Path& path) {
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // A FIFO would block.
  if (!fd.valid()) return ReadFailed(errno == ESTALE ? ENOENT : errno, path);
  return File(path, std::move(fd));
}

absl::Status File::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return WriteFailed(errno, "write", path_);
    bytes = bytes.subspan(static_cast<size_t>(written));
    size_bytes_ += static_cast<uint64_t>(written);
  }
  if (size_bytes_ - flushing_bytes_ >= kFlushBytes) {
    sync_file_range(fd_.get(), static_cast<off_t>(flushing_bytes_), 0, SYNC_FILE_RANGE_WRITE);
    flushing_bytes_ = size_bytes_;
  }
  return absl::OkStatus();
}

absl::Status File::Sync() {
  return fdatasync(fd_.get()) == 0 ? absl::OkStatus() : WriteFailed(errno, "write", path_);
}

absl::Status File::ReadAt(uint64_t offset_bytes, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got =
        pread(fd_.get(), into.data(), into.size(), static_cast<off_t>(offset_bytes));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return ReadFailed(errno == ESTALE ? ENOENT : errno, path_);
    if (got == 0) {
      return Diagnose(Problem::kStoreDamaged, DataLoss("'%s' ends early, before byte %d",
                                                       Printable(path_.string()), offset_bytes));
    }
    into = into.subspan(static_cast<size_t>(got));
    offset_bytes += static_cast<uint64_t>(got);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadAll(uint64_t max_bytes) const {
  struct stat info = {};
  if (fstat(fd_.get(), &info) != 0) return ReadFailed(errno, path_);
  std::string bytes(std::min(static_cast<uint64_t>(info.st_size), max_bytes), '\0');
  RDMAD_RETURN_IF_ERROR(ReadAt(0, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

absl::Status MakeFolders(const Path& folder) {
  constexpr mode_t kMode = 0777;
  std::error_code ignored;
  if (std::filesystem::is_directory(folder, ignored)) return absl::OkStatus();
  if (folder.has_relative_path()) RDMAD_RETURN_IF_ERROR(MakeFolders(folder.parent_path()));
  if (mkdir(folder.c_str(), kMode) != 0 && errno != EEXIST)
    return WriteFailed(errno, "make", folder);
  return SyncFolder(folder.parent_path());
}

absl::Status Rename(const Path& from, const Path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return WriteFailed(errno, "rename", from);
  return SyncFolder(to.parent_path());
}

bool IsOlderThan(const Path& path, std::chrono::seconds age) {
  std::error_code error;
  const auto changed = std::filesystem::last_write_time(path, error);
  return !error && std::filesystem::file_time_type::clock::now() - changed > age;
}

absl::StatusOr<std::vector<std::string>> ListNames(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR) {
    return ReadFailed(error.value(), folder);
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace rdmad::disk
