#pragma once

// Functions that let a stream's ports read this node's memory.

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "daemon/engine/registrar.h"
#include "daemon/gpu/gpus.h"
#include "daemon/memory/buffer.h"
#include "transports/finding.h"
#include "transports/transport.h"

namespace rdmad::serve {

using engine::Obstacle;
using engine::Ports;

// Memory that a reader can read until this is destroyed.
struct Region {
  Slice slice;
  std::vector<std::pair<size_t, Grant>> grants;  // By rail. Not empty.
  bool is_slot = false;  // It is a slot, which other streams may be waiting for.
};

using RegionRef = std::shared_ptr<const Region>;

// Which rails can read some GPU memory.
struct RailReach {
  SegmentRef segment;  // Null if none can.
  engine::RailSet rails = 0;

  // Why no RDMA rail can, if so. The pieces then pass through host memory.
  std::optional<Finding> host_staging;
};

// Registers the segment with the ports that reach it. Blocks.
RailReach FindReach(gpu::Gpus& gpus, const Ports& ports, const SegmentRef& segment);

// As FindReach, for the space in which to pack `source`'s pieces. If every port is far from
// `source`, as on a fabric that isolates its rails, the space is on another GPU that is beside a
// port and that `source` can write to. Blocks.
RailReach FindPackSpace(gpu::Gpus& gpus, const Ports& ports, const Gpu& source);

// The rails for the host memory of a GPU's buffer: those beside that GPU, or else all.
engine::RailSet FindHomeRails(gpu::Gpus& gpus, const Ports& ports, const memory::Extents& extents);

// Returns null, and sets `obstacle`, if one of `rails` fails. Blocks unless the slice is
// registered.
RegionRef Expose(const Ports& ports, engine::RailSet rails, Slice slice, bool is_slot,
                 std::optional<Obstacle>& obstacle);

}  // namespace rdmad::serve
