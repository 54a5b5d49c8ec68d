#include "transports/region_limits.h"

#include <algorithm>
#include <bit>

#include "common/page_tables.h"

namespace rdmad {
namespace {

// A chunk of this size is quick to register, and is a small part of any NIC's page table.
constexpr uint64_t kLargestChunkBytes = 1 * kGiB;

// Chunks shrink on a device with small regions, so that its largest region holds this many.
constexpr uint64_t kLeastChunksInRegion = 32;

// Users of both EFA and eRDMA report running out at about this many pages, whatever the device says
// its largest region is.
constexpr uint64_t kPagesOfCappedTable = 24'000'000;

}  // namespace

// The NIC is shared with NCCL, which needs many regions and few pages. So leave half of the
// regions, and a quarter of the pages, to other programs.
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
