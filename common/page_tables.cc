#include "common/page_tables.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

namespace rdmad {

void FillPageTables(std::span<std::byte> mapped, Access access,
                    absl::FunctionRef<bool()> is_wanted) {
  // Each call keeps the process's other threads from mapping memory.
  constexpr size_t kStepBytes = 2 * kMiB;
  const int advice = access == Access::kReadWrite ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  for (size_t done = 0; done < mapped.size() && is_wanted(); done += kStepBytes) {
    if (madvise(&mapped[done], std::min(kStepBytes, mapped.size() - done), advice) != 0) return;
  }
}

// Most systems give shared memory no huge pages as it faults, but all will make one on request
// where there is a small one.
bool TakeHugePages(std::span<std::byte> mapped) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  size_t huge_bytes = 0;
  for (size_t at = -reinterpret_cast<uintptr_t>(mapped.data()) % kHugePageBytes;
       at + kHugePageBytes <= mapped.size(); at += kHugePageBytes) {
    if (madvise(&mapped[at], 1, MADV_POPULATE_WRITE) != 0) break;
    if (madvise(&mapped[at], kHugePageBytes, kCollapse) == 0) {
      huge_bytes += kHugePageBytes;
    } else if (errno != EAGAIN) {  // That is about this page alone, which a NIC may have pinned.
      break;
    }
  }
  return huge_bytes == mapped.size();
}

}  // namespace rdmad
