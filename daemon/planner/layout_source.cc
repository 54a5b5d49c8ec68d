#include "daemon/planner/layout_source.h"

#include <map>

namespace rdmad {

std::vector<LayoutSource> ListLayoutSources(const NodeContext& context,
                                            const wire::Version& version, const Members& members) {
  std::map<uint32_t, Peer> peers;
  for (const wire::Version::Part& part : version.parts()) {
    const wire::Process& holder = version.holders(static_cast<int>(part.holder()));
    if (context.IsSelf(holder)) {
      peers[part.layout()] = {};
    } else if (const wire::Member* member = members.Find(holder)) {
      peers.try_emplace(part.layout(), Peer::Of(*member));
    }
  }
  std::vector<LayoutSource> sources;
  for (const wire::Version::Part& part : version.parts()) {
    sources.push_back({version.layouts(static_cast<int>(part.layout())), peers[part.layout()]});
  }
  return sources;
}

}  // namespace rdmad
