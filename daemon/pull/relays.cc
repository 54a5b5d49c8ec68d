#include "daemon/pull/relays.h"

#include <algorithm>
#include <map>
#include <utility>

namespace rdmad::pull {

bool Relay::Has(uint64_t plan) const { return std::ranges::count(plans, plan) > 0; }

std::vector<Relay> ListRelays(const catalog::ModelView& view, catalog::VersionId version) {
  std::vector<Relay> relays;
  for (const auto& [node, holding] : *view.holdings) {
    const wire::Member* member = view.members->Find(holding->node());
    if (member == nullptr) continue;
    for (const wire::Holding::Copy& copy : holding->copies()) {
      if (catalog::VersionId{copy.version_id()} != version) continue;
      relays.push_back(
          {holding->node(), member->address(), {copy.plans().begin(), copy.plans().end()}});
    }
  }
  return relays;
}

void OrderRelays(std::vector<Relay>& relays, uint64_t plan, Runtime& runtime) {
  for (size_t left = relays.size(); left > 1; --left) {
    std::swap(relays[left - 1], relays[runtime.Random() % left]);
  }
  std::map<std::vector<uint64_t>, int> seen;
  std::map<std::string, int> turn;
  for (const Relay& relay : relays) {
    turn[relay.process.node()] = relay.Has(plan) ? 0 : ++seen[relay.plans];
  }
  std::ranges::stable_sort(relays, {},
                           [&](const Relay& relay) { return turn.at(relay.process.node()); });
}

}  // namespace rdmad::pull
