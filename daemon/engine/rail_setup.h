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
    bool is_far = false;  // The port is on a different NUMA node from the home.
  };

  std::vector<Way> ways;
  bool lands = false;  // The rails read into the home, and pieces are then copied to the GPU.
  std::optional<Finding> host_staging;  // Why `lands` is set, for RDMA rails.
  bool takes_deltas = true;
};

// What the pieces of one attempt need.
struct RailNeeds {
  memory::Extents extents;  // Has no GPU extent unless some of the pieces will lie in it.
  bool has_deltas = false;  // Some pieces may come as deltas.
};

// Chooses among the rails, whose ends on this node are `ports`. For host memory it chooses them
// all. For a GPU it chooses the nearest ports that can reach GPU memory, or else just the nearest:
// one NIC about fills a GPU's PCIe link, and the others serve other GPUs. Blocks.
RailSetup SetUpRails(gpu::Gpus& gpus, const Ports& ports, const RailNeeds& needs);

}  // namespace rdmad::engine
