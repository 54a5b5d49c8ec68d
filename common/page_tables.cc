#include "common/page_tables.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

namespace rdmad {
namespace {

// Advice for madvise that glibc 2.28's headers lack. A kernel that lacks it answers EINVAL.
constexpr int kPopulateRead = 22;   // MADV_POPULATE_READ, from Linux 5.14.
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14.
constexpr int kCollapse = 25;       // MADV_COLLAPSE, from Linux 6.1.

}  // namespace

void FillPageTables(std::span<std::byte> mapped, Access access,
                    absl::FunctionRef<bool()> is_wanted) {
  // Small steps, because each madvise call blocks mmap on the process's other threads.
  constexpr size_t kStepBytes = 2 * kMiB;
  const int advice = access == Access::kReadWrite ? kPopulateWrite : kPopulateRead;
  for (size_t done = 0; done < mapped.size() && is_wanted(); done += kStepBytes) {
    if (madvise(&mapped[done], std::min(kStepBytes, mapped.size() - done), advice) != 0) return;
  }
}

// Most systems do not give shared memory huge pages on a fault. MADV_COLLAPSE works regardless,
// provided that the range already has at least one small page.
bool TakeHugePages(std::span<std::byte> mapped) {
  size_t huge_bytes = 0;
  for (size_t at = -reinterpret_cast<uintptr_t>(mapped.data()) % kHugePageBytes;
       at + kHugePageBytes <= mapped.size(); at += kHugePageBytes) {
    if (madvise(&mapped[at], 1, kPopulateWrite) != 0) break;
    if (madvise(&mapped[at], kHugePageBytes, kCollapse) == 0) {
      huge_bytes += kHugePageBytes;
    } else if (errno != EAGAIN) {  // EAGAIN concerns only this page, which a NIC may have pinned.
      break;
    }
  }
  return huge_bytes == mapped.size();
}

}  // namespace rdmad
