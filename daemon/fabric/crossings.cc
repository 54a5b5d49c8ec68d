#include "daemon/fabric/crossings.h"

#include <algorithm>
#include <ranges>

namespace rdmad::fabric {
namespace {

// Bounds on the back-off after a failed crossing. The upper bound is long, because a fabric that
// isolates its rails will never let a crossing pass.
constexpr absl::Duration kFirstPause = absl::Seconds(10);
constexpr absl::Duration kLongestPause = absl::Minutes(30);

// No machine has more GPUs than this, but a peer can claim any number (BOUNDED).
constexpr size_t kMostGroups = 16;

using Group = std::vector<const WirePort*>;

// The ports that are on offer, and on the same network as `like`.
template <typename Filter>
Group ListPorts(const wire::Ports& ports, const WirePort& like, Filter filter) {
  Group found;
  for (const WirePort& port : ports.ports()) {
    if (!port.has_obstacle() && port.gpu_group() != 0 && port.transport() == like.transport() &&
        port.link_layer() == like.link_layer() && filter(port)) {
      found.push_back(&port);
    }
  }
  return found;
}

// Appends pairs that give each port of both groups a partner in the other group, unless a rail
// already does. Each local GPU starts at a different port of the peer's, so that small transfers
// spread too.
void Join(const Group& ours, const Group& theirs, const std::vector<const PortPair*>& rails,
          std::vector<PortPair>& pairs) {
  std::set<std::string> our_joined;
  std::set<std::string> their_joined;
  for (const PortPair* rail : rails) {
    if (std::ranges::count(ours, rail->ours.name(), &WirePort::name) > 0 &&
        std::ranges::count(theirs, rail->theirs.name(), &WirePort::name) > 0) {
      our_joined.insert(rail->ours.name());
      their_joined.insert(rail->theirs.name());
    }
  }
  for (size_t i = 0; i < std::max(ours.size(), theirs.size()); ++i) {
    const WirePort& our_port = *ours[i % ours.size()];
    const WirePort& their_port = *theirs[(i + our_port.gpu_group()) % theirs.size()];
    if (!our_joined.contains(our_port.name()) || !their_joined.contains(their_port.name())) {
      pairs.push_back({our_port, their_port});
    }
  }
}

std::vector<PortPair> ListWanted(const Pairing& pairing, const std::vector<std::string>& names) {
  const std::vector<const PortPair*> rails = pairing.BestRails();
  if (rails.empty()) return {};
  const WirePort& like = rails.front()->ours;
  const Group ours = ListPorts(pairing.ours(), like, [&](const WirePort& port) {
    return std::ranges::count(names, port.name()) > 0;
  });
  if (ours.empty()) return {};

  std::map<uint32_t, Group> groups;
  for (const WirePort* port :
       ListPorts(pairing.theirs(), like, [](const WirePort&) { return true; })) {
    groups[port->gpu_group()].push_back(port);
  }
  std::vector<PortPair> pairs;
  for (const Group& theirs : std::views::values(groups) | std::views::take(kMostGroups)) {
    Join(ours, theirs, rails, pairs);
  }
  return pairs;
}

// Whether each of the pair's ports has passed with another partner, so that a failure would be the
// fabric's fault.
bool HasProvedPorts(const Pairing& pairing, const PortPair& pair) {
  const std::vector<const PortPair*> rails = pairing.BestRails();
  return std::ranges::any_of(rails,
                             [&](auto* rail) { return rail->ours.name() == pair.ours.name(); }) &&
         std::ranges::any_of(rails,
                             [&](auto* rail) { return rail->theirs.name() == pair.theirs.name(); });
}

}  // namespace

void Crossings::Setback::Extend(absl::Time now) {
  pause = std::clamp(2 * pause, kFirstPause, kLongestPause);
  until = now + pause;
}

std::vector<PortPair> Crossings::NextRound(const Pairing& pairing,
                                           const std::vector<std::string>& ours, absl::Time now) {
  if (!fabric_allows_ && (!being_tried_.empty() || now < scouting_.until)) return {};
  const auto avoided_until = [this](const PortPair& pair) {
    const auto setback = setbacks_.find(pair.names());
    return setback == setbacks_.end() ? absl::InfinitePast() : setback->second.until;
  };
  std::vector<PortPair> round = ListWanted(pairing, ours);
  std::erase_if(round, [&](const PortPair& pair) {
    return IsRail(pair.names()) || being_tried_.contains(pair.names()) ||
           now < avoided_until(pair) || pairing.Avoids(pair.names(), now) ||
           (!fabric_allows_ && !HasProvedPorts(pairing, pair));
  });
  if (!fabric_allows_ && !round.empty()) round = {std::ranges::min(round, {}, avoided_until)};
  for (const PortPair& pair : round) being_tried_.insert(pair.names());
  return round;
}

void Crossings::OnPassed(const PortPair& pair) {
  being_tried_.erase(pair.names());
  fabric_allows_ = true;
  rails_.insert_or_assign(pair.names(), pair);
}

void Crossings::OnFailed(const PortNames& pair, absl::Time now) {
  being_tried_.erase(pair);
  rails_.erase(pair);
  setbacks_[pair].Extend(now);
  if (!fabric_allows_) scouting_.Extend(now);
}

void Crossings::Forget(const std::string& our_port) {
  const auto has_it = [&](const auto& entry) { return entry.first.first == our_port; };
  std::erase_if(rails_, has_it);
  std::erase_if(setbacks_, has_it);
}

void Crossings::Forget(const PortNames& pair) {
  rails_.erase(pair);
  setbacks_.erase(pair);
}

void Crossings::Prune(const Pairing& pairing) {
  const std::vector<const PortPair*> best = pairing.BestRails();
  std::erase_if(rails_, [&](const auto& entry) {
    const auto& [names, pair] = entry;
    return best.empty() || best.front()->ours.transport() != pair.ours.transport() ||
           pairing.IsRail(names) || !pairing.Offers(names);
  });
}

bool Crossings::IsRail(const PortNames& pair) const { return rails_.contains(pair); }

std::vector<const PortPair*> Crossings::Rails() const {
  std::vector<const PortPair*> rails;
  rails.reserve(rails_.size());
  for (const PortPair& pair : std::views::values(rails_)) rails.push_back(&pair);
  return rails;
}

}  // namespace rdmad::fabric
