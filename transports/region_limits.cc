#include "transports/region_limits.h"

#include <algorithm>
#include <bit>

#include "common/page_tables.h"

namespace rdmad {
namespace {

// Quick to register, and a small part of any NIC's table.
constexpr uint64_t kLargestChunkBytes = 1 * kGiB;
constexpr uint64_t kLeastChunksInRegion = 32;

// Users of both EFA and eRDMA have run out at about this many, whatever the largest region.
constexpr uint64_t kPagesOfCappedTable = 24'000'000;

}  // namespace

// The NIC is shared with NCCL, which needs many regions and few pages. So half of the regions are
// left to others, and a quarter of the pages.
RegionLimits RegionLimits::Of(uint64_t max_region_bytes, uint64_t max_regions, bool caps_pages) {
  const uint64_t region_pages = std::max<uint64_t>(max_region_bytes / kPageBytes, 1);
  RegionLimits limits = {.region_bytes = region_pages * kPageBytes,
                         .regions = std::max<uint64_t>(max_regions / 2, 1)};
  limits.chunk_bytes = std::min(limits.region_bytes,
                                std::clamp(std::bit_floor(max_region_bytes / kLeastChunksInRegion),
                                           kHugePageBytes, kLargestChunkBytes));
  if (caps_pages) limits.pages = std::min(region_pages, kPagesOfCappedTable / 4 * 3);
  return limits;
}

}  // namespace rdmad
