#pragma once

#include <string>
#include <vector>

#include "daemon/catalog/view.h"
#include "daemon/node_context.h"
#include "daemon/planner/document.h"

namespace rdmad {

// A rank's layout, and a daemon that has it. An empty address means this one.
struct LayoutSource {
  ContentId id;
  std::string address;
};

// By rank. Any live holder of a rank with that layout will do, and this node best of all. With
// none, this node's cache is the last hope.
std::vector<LayoutSource> ListLayoutSources(const NodeContext& context,
                                            const wire::Version& version, const Members& members);

}  // namespace rdmad
