#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "common/mapping.h"
#include "common/units.h"

namespace rdmad {

inline constexpr uint64_t kHugePageBytes = 2 * kMiB;

// Filling the page tables in advance is not worth the trouble for a smaller segment.
inline constexpr uint64_t kLeastPreparedBytes = 4 * kMiB;

// Pre-faults a mapping, so that the first access takes no page faults. The contents do not change.
// This is slow, so it stops early once `is_wanted` returns false. Does nothing before Linux 5.14.
void FillPageTables(std::span<std::byte> mapped, Access access,
                    absl::FunctionRef<bool()> is_wanted);

// Moves shared memory to huge pages, if the system has any, because a GPU or a NIC pins those far
// more quickly. The contents do not change. Returns whether the whole range is now in huge pages.
// Does nothing before Linux 6.1.
bool TakeHugePages(std::span<std::byte> mapped);

}  // namespace rdmad
