#pragma once

#include <optional>
#include <vector>

#include "daemon/fabric/rail.h"
#include "daemon/gpu/gpus.h"

namespace rdmad::engine {

// How each rail of a route will fill a segment.
struct RailSetup {
  struct Way {
    absl::Status registered;
    bool chosen = true;
    bool is_far = false;  // From the segment, by NUMA node.
    bool lands = false;   // It reads into the landing pool, from which pieces are copied on.
  };

  std::vector<Way> ways;
  std::optional<Finding> host_staging;  // Why RDMA rails land.
};

// Registers the segment, or else `landing`, with the rails that should be used. For host memory
// that is all of them. One NIC about fills a GPU's PCIe link, and the others serve other GPUs, so
// for a GPU it is the nearest that reach its memory, or failing that the nearest. Blocks.
RailSetup SetUpRails(gpu::Gpus& gpus, const std::vector<fabric::RailUse>& rails,
                     const SegmentRef& segment, const SegmentRef& landing);

}  // namespace rdmad::engine
