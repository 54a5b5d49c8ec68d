#include "daemon/plan/layout_source.h"

#include <map>

namespace rdmad::plan {

std::vector<LayoutSource> ListLayoutSources(const wire::Process& self, const wire::Version& version,
                                            const catalog::Members& members) {
  std::map<uint32_t, rpc::Peer> peers;
  for (const wire::Version::Part& part : version.parts()) {
    const wire::Process& holder = version.holders(static_cast<int>(part.holder()));
    if (rpc::IsSameProcess(holder, self)) {
      peers[part.layout()] = {};
    } else if (!peers.contains(part.layout())) {
      if (const wire::Member* member = members.Find(holder)) {
        peers[part.layout()] = rpc::Peer::Of(*member);
      }
    }
  }
  std::vector<LayoutSource> sources;
  sources.reserve(version.parts().size());
  for (const wire::Version::Part& part : version.parts()) {
    sources.push_back({version.layouts(static_cast<int>(part.layout())), peers[part.layout()]});
  }
  return sources;
}

}  // namespace rdmad::plan
