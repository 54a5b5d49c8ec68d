#pragma once

#include <cstdint>

#include "common/units.h"

namespace rdmad {

// What this daemon may register with one NIC.
struct RegionLimits {
  // Derives the limits from those that the device reports. Set `caps_pages` for a NIC family whose
  // regions share one page table of unreported size.
  static RegionLimits Of(uint64_t max_region_bytes, uint64_t max_regions, bool caps_pages);

  uint64_t region_bytes = 0;  // The largest region.
  uint64_t chunk_bytes = 0;
  uint64_t regions = 0;
  uint64_t pages = UINT64_MAX;  // Small and huge pages count alike.
};

}  // namespace rdmad
