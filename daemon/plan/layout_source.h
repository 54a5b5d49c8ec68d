#pragma once

#include <vector>

#include "daemon/catalog/view.h"
#include "daemon/plan/document.h"
#include "daemon/rpc/peer.h"

namespace rdmad::plan {

// A rank's layout, and a daemon that has it.
struct LayoutSource {
  ContentId id;
  rpc::Peer peer;
};

// Chooses where to get each rank's layout: this node if it holds a rank with that layout, or else
// any live node that does. If there is none, the source is this node, whose cache may have it.
std::vector<LayoutSource> ListLayoutSources(const wire::Process& self, const wire::Version& version,
                                            const catalog::Members& members);

}  // namespace rdmad::plan
