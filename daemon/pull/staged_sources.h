#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "daemon/pull/copy_layout.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// Where a staged version's bytes lie, and how they came. It pins no memory, and any thread may use
// it.
struct StagedSources {
  struct Copy {
    engine::PieceTableRef table;  // Every piece has arrived.
    uint64_t segment = 0;
  };

  // Sets the sources, of which there is one for each piece, and the counts of bytes. If some were
  // pushed on this `node`, that becomes the first route.
  void Write(const std::string& node, v1::Staged& staged) const;

  plan::PlanRef plan;
  std::vector<uint64_t> part_segments;  // For each of the plan's local ranks.
  std::vector<Copy> copies;
  std::shared_ptr<const std::vector<CopyLayout::Location>> locations;  // In `copies`.
};

}  // namespace rdmad::pull
