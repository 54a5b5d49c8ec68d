#pragma once

#include <memory>
#include <optional>

#include "transports/libfabric/endpoint.h"
#include "transports/region_cache.h"

namespace rdmad::libfabric {

// Registers one memory region, in the mode that the provider needs. Peers will read it through
// `serving`. `method` is set for a range on a GPU. Blocks.
absl::StatusOr<MemoryRegion> RegisterRange(const std::shared_ptr<Endpoint>& serving,
                                           const Slice& range, std::optional<GpuDirect> method);

}  // namespace rdmad::libfabric
