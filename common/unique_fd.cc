#include "common/unique_fd.h"

#include <unistd.h>

#include <cerrno>

namespace rdmad {

void UniqueFd::Reset(int fd) {
  const int saved_errno = errno;
  if (valid()) close(fd_);
  fd_ = fd;
  errno = saved_errno;
}

}  // namespace rdmad
