#include "client/rdmactl/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <string>

#include "common/status.h"
#include "common/text.h"
#include "common/unique_fd.h"

namespace rdmad::ctl {

absl::StatusOr<Mapping> MapFile(const std::filesystem::path& path) {
  const std::string what = "cannot read " + Quote(path.string());
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // A FIFO would block.
  struct stat info = {};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) {
    const absl::Status error = ErrnoError(errno, what);
    const bool dangling = absl::IsNotFound(error) && lstat(path.c_str(), &info) == 0;
    return WithAdvice(error, dangling ? "It is a link to a missing file; download the model again"
                                      : "Check the path");
  }
  if (!S_ISREG(info.st_mode)) return InvalidArgument("%s: it is not a regular file", what);
  absl::StatusOr<Mapping> mapping = Mapping::Of(fd.get(), Access::kReadOnly);
  if (!mapping.ok()) return WithContext(mapping.status(), what);
  return mapping;
}

}  // namespace rdmad::ctl
