#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "daemon/engine/striper.h"
#include "daemon/gpu/gpus.h"
#include "transports/finding.h"
#include "transports/transport.h"

// Letting a stream's ports read this node's memory. It blocks, for seconds if a port has yet to
// register a large segment.

namespace rdmad::serve {

// By the reader's rails.
using Ports = std::vector<std::shared_ptr<Port>>;

// Memory that can be read for as long as this lives.
struct Region {
  Slice slice;
  std::vector<std::pair<size_t, Grant>> grants;  // By rail. Not empty.
  bool is_slot = false;                          // Others are waiting for it.
};

using RegionRef = std::shared_ptr<const Region>;

// What keeps one rail from serving. With kGpuFailed, no other would do better.
struct Obstacle {
  size_t rail = 0;
  absl::Status error;
};

// Which rails can read a segment.
struct RailReach {
  engine::RailSet rails = 0;

  // Why RDMA rails cannot, if none can. Its pieces then pass through host memory.
  std::optional<Finding> host_staging;
};

// Every port reaches host memory. For a GPU's, this registers the segment with those that can.
RailReach FindReach(gpu::Gpus& gpus, const Ports& ports, const SegmentRef& segment);

// Returns null, and sets `obstacle`, if one of `rails` fails.
RegionRef Expose(const Ports& ports, engine::RailSet rails, Slice slice, bool is_slot,
                 std::optional<Obstacle>& obstacle);

}  // namespace rdmad::serve
