#pragma once

#include <optional>
#include <vector>

#include "daemon/engine/registrar.h"
#include "daemon/memory/buffer.h"
#include "transports/finding.h"

namespace rdmad::engine {

// How each rail of a route will fill a buffer.
struct RailSetup {
  struct Way {
    bool chosen = true;
    bool is_far = false;  // From the home, by NUMA node.
  };

  std::vector<Way> ways;
  bool lands = false;  // They read into the home, from which pieces are copied to the GPU.
  std::optional<Finding> host_staging;  // Why, if they are RDMA rails.
  bool takes_deltas = true;
};

// What the pieces of one attempt need.
struct RailNeeds {
  memory::Extents extents;  // With none on a GPU, unless some of the pieces will be there.
  bool has_deltas = false;  // Perhaps.
};

// Chooses among the rails, whose ends on this node are `ports`. For host memory it takes them all.
// One NIC about fills a GPU's PCIe link, and the others serve other GPUs, so for a GPU it takes the
// nearest that reach its memory, or failing that the nearest. Blocks.
RailSetup SetUpRails(gpu::Gpus& gpus, const Ports& ports, const RailNeeds& needs);

}  // namespace rdmad::engine
