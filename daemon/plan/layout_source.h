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

// By rank. Any live holder of a rank with that layout will do, and this node best of all. With
// none, this node's cache is the last hope.
std::vector<LayoutSource> ListLayoutSources(const wire::Process& self, const wire::Version& version,
                                            const catalog::Members& members);

}  // namespace rdmad::plan
