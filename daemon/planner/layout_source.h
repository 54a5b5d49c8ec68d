#pragma once

#include <vector>

#include "daemon/catalog/view.h"
#include "daemon/network/peer.h"
#include "daemon/node_context.h"
#include "daemon/planner/document.h"

namespace rdmad {

// A rank's layout, and a daemon that has it.
struct LayoutSource {
  ContentId id;
  Peer peer;
};

// By rank. Any live holder of a rank with that layout will do, and this node best of all. With
// none, this node's cache is the last hope.
std::vector<LayoutSource> ListLayoutSources(const NodeContext& context,
                                            const wire::Version& version, const Members& members);

}  // namespace rdmad
