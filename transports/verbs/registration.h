#pragma once

#include <optional>

#include "transports/region_cache.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// Makes one memory region. `method` is for a range on a GPU. Blocks.
absl::StatusOr<MemoryRegion> RegisterRange(const std::shared_ptr<const Device>& device,
                                           const Slice& range, std::optional<GpuDirect> method);

}  // namespace rdmad::verbs
