#pragma once

#include <optional>
#include <vector>

#include "daemon/fabric/rail.h"
#include "daemon/gpu/gpus.h"
#include "daemon/memory/buffer.h"

namespace rdmad::engine {

// How each rail of a route will fill a buffer.
struct RailSetup {
  struct Way {
    absl::Status registered;
    bool chosen = true;
    bool is_far = false;  // From the home, by NUMA node.
    bool lands = false;   // It reads into the home, from which pieces are copied to the GPU.
  };

  std::vector<Way> ways;
  std::optional<Finding> host_staging;  // Why RDMA rails land.
  bool takes_deltas = true;
};

// What the pieces of one attempt need.
struct RailNeeds {
  memory::Extents extents;  // With none on a GPU, unless some of the pieces will be there.
  bool spills = false;      // Some will not.
  bool has_deltas = false;  // Perhaps.
};

// Registers the buffer with the rails that should be used. For host memory that is all of them. One
// NIC about fills a GPU's PCIe link, and the others serve other GPUs, so for a GPU it is the
// nearest that reach its memory, or failing that the nearest. Blocks.
absl::StatusOr<RailSetup> SetUpRails(gpu::Gpus& gpus, const std::vector<fabric::RailUse>& rails,
                                     const RailNeeds& needs);

}  // namespace rdmad::engine
