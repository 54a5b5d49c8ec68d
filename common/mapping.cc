#include "common/mapping.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "common/status.h"

namespace rdmad {

absl::StatusOr<Mapping> Mapping::Of(int fd, Access access) {
  struct stat info = {};
  if (fstat(fd, &info) != 0) return ErrnoError(errno, "fstat");
  Mapping mapping;
  if (info.st_size == 0) return mapping;

  const auto size = static_cast<size_t>(info.st_size);
  const int protection = access == Access::kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  void* address = mmap(nullptr, size, protection, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) return ErrnoError(errno, "mmap");
  mapping.data_ = {static_cast<std::byte*>(address), Unmap{size}};
  if (madvise(address, size, MADV_DONTFORK) != 0) return ErrnoError(errno, "madvise");
  madvise(address, size, MADV_HUGEPAGE);  // Only a hint; many kernels refuse it for shared memory.
  madvise(address, size, MADV_DONTDUMP);  // A core file should not hold the weights.
  return mapping;
}

void Mapping::Unmap::operator()(std::byte* data) const { munmap(data, size_bytes); }

}  // namespace rdmad
