#include "common/mapping.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "common/page_tables.h"
#include "common/status.h"

namespace rdmad {
namespace {

// Only a mapping that starts on a huge page can have huge pages.
void* MapAligned(int fd, size_t size, int protection) {
  if (size < kHugePageBytes) return mmap(nullptr, size, protection, MAP_SHARED, fd, 0);
  const size_t whole_size = RoundUp(size, kHugePageBytes) + kHugePageBytes;
  void* reserved = mmap(nullptr, whole_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return reserved;
  const size_t head = -reinterpret_cast<uintptr_t>(reserved) % kHugePageBytes;
  std::byte* const start = static_cast<std::byte*>(reserved) + head;
  void* address = mmap(start, size, protection, MAP_SHARED | MAP_FIXED, fd, 0);

  const int error = errno;
  const size_t kept = address == MAP_FAILED ? 0 : RoundUp(size, getpagesize());
  if (head > 0) munmap(reserved, head);
  munmap(start + kept, whole_size - head - kept);
  errno = error;
  return address;
}

}  // namespace

absl::StatusOr<Mapping> Mapping::Of(int fd, Access access) {
  struct stat info = {};
  if (fstat(fd, &info) != 0) return ErrnoError(errno, "fstat");
  Mapping mapping;
  if (info.st_size == 0) return mapping;

  const auto size = static_cast<size_t>(info.st_size);
  const int protection = access == Access::kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  void* address = MapAligned(fd, size, protection);
  if (address == MAP_FAILED) return ErrnoError(errno, "mmap");
  mapping.data_ = {static_cast<std::byte*>(address), Unmap{size}};
  if (madvise(address, size, MADV_DONTFORK) != 0) return ErrnoError(errno, "madvise");
  madvise(address, size, MADV_HUGEPAGE);  // Only a hint; many kernels refuse it for shared memory.
  madvise(address, size, MADV_DONTDUMP);  // A core file should not hold the weights.
  return mapping;
}

void Mapping::Unmap::operator()(std::byte* data) const { munmap(data, size_bytes); }

}  // namespace rdmad
