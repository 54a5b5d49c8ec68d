#include "common/page_tables.h"

#include <sys/mman.h>

#include <algorithm>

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

}  // namespace rdmad
