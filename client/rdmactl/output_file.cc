#include "client/rdmactl/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

constexpr mode_t kMode = 0666;

absl::Status Explain(const absl::Status& error, const std::filesystem::path& path) {
  return WithAdvice(WithContext(error, "cannot write " + Quote(path.string())),
                    "Choose a folder that is writable and has room");
}

}  // namespace

OutputFile::OutputFile(const std::filesystem::path& path)
    : path_(path),
      temporary_(path.parent_path() / absl::StrCat(".rdmactl-", absl::Hex(SecureRandom()))) {}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::filesystem::path& path,
                                                               uint64_t size_bytes) {
  std::unique_ptr<OutputFile> file(new OutputFile(path));
  RDMAD_RETURN_IF_ERROR(Explain(file->Open(size_bytes), path));
  return file;
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::CreateWith(
    const std::filesystem::path& path, absl::string_view contents) {
  RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file, Create(path, contents.size()));
  std::ranges::copy(contents, reinterpret_cast<char*>(file->data()));
  RDMAD_RETURN_IF_ERROR(file->Flush());
  return file;
}

OutputFile::~OutputFile() {
  if (named_) unlink(temporary_.c_str());
}

absl::Status OutputFile::Open(uint64_t size_bytes) {
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  if (error) return ErrnoError(error.value(), "making its folder");
  fd_.Reset(open(path_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, kMode));
  if (!fd_.valid()) {
    fd_.Reset(open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, kMode));
    if (!fd_.valid()) return ErrnoError(errno, "open");
    named_ = true;
  }
  if (size_bytes == 0) return absl::OkStatus();
  if (const int rc = posix_fallocate(fd_.get(), 0, static_cast<off_t>(size_bytes)); rc != 0) {
    return ErrnoError(rc, "reserving space");
  }
  RDMAD_ASSIGN_OR_RETURN(mapping_, Mapping::Of(fd_.get(), Access::kReadWrite));
  return absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  mapping_ = {};
  if (fdatasync(fd_.get()) != 0) return Explain(ErrnoError(errno, "fdatasync"), path_);
  return absl::OkStatus();
}

absl::Status OutputFile::Publish() {
  RDMAD_RETURN_IF_ERROR(Flush());
  const std::string self = absl::StrCat("/proc/self/fd/", fd_.get());
  if (!named_ &&
      linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return Explain(ErrnoError(errno, "linkat"), path_);
  }
  named_ = true;
  if (rename(temporary_.c_str(), path_.c_str()) != 0)
    return Explain(ErrnoError(errno, "rename"), path_);
  named_ = false;
  return absl::OkStatus();
}

}  // namespace rdmad::ctl
