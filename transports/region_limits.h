#pragma once

#include <cstdint>

#include "common/units.h"

namespace rdmad {

// What this daemon may register with one NIC.
struct RegionLimits {
  // From what the device states. `caps_pages` is for a family with one table of pages for all its
  // regions, whose size it does not state.
  static RegionLimits Of(uint64_t max_region_bytes, uint64_t max_regions, bool caps_pages);

  uint64_t region_bytes = 0;  // The largest.
  uint64_t chunk_bytes = 0;
  uint64_t regions = 0;
  uint64_t pages = UINT64_MAX;  // Small or huge.
};

}  // namespace rdmad
