#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "common/mapping.h"
#include "common/units.h"

namespace rdmad {

inline constexpr uint64_t kHugePageBytes = 2 * kMiB;

// A smaller segment is not worth preparing before it is used.
inline constexpr uint64_t kLeastPreparedBytes = 4 * kMiB;

// Takes the page faults that a first access to a mapping would, and changes no byte. Slow, so it
// stops once `is_wanted` returns false. Does nothing before Linux 5.14.
void FillPageTables(std::span<std::byte> mapped, Access access,
                    absl::FunctionRef<bool()> is_wanted);

// Has shared memory take huge pages, if the system has some to give. They
// are far quicker to pin, for a GPU or a NIC. It changes no byte. Does nothing before Linux 6.1.
// Returns whether all of it is now in huge pages.
bool TakeHugePages(std::span<std::byte> mapped);

}  // namespace rdmad
