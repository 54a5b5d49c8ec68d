#include "daemon/fabric/pairing.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace rdmad::fabric {
namespace {

// A pair that fails is avoided for a time that doubles between these bounds, so that a flapping
// rail does not stall every transfer.
constexpr absl::Duration kFirstProbePause = absl::Seconds(5);
constexpr absl::Duration kLongestProbePause = absl::Minutes(2);
// A pair's back-off starts over if it has not failed for this long after its last pause.
constexpr absl::Duration kMemory = absl::Minutes(10);

// The most pairs that one search tries on a transport. A pair that cannot talk takes seconds to
// fail, and 32 ports make 1024 pairs. Later searches try the rest.
constexpr size_t kMaxTriesOfTransport = 96;
constexpr int kMaxPeerPorts = 256;
constexpr int kMaxSharers = 31;  // Besides a port's first partner.

std::string DescribePort(const WirePort& port) {
  return port.address().empty() ? port.name()
                                : absl::StrCat(port.name(), " (", port.address(), ")");
}

bool SharePort(const PortPair& a, const PortPair& b) {
  return a.ours.name() == b.ours.name() || a.theirs.name() == b.theirs.name();
}

// A greedy matching: takes each pair that shares no port with an earlier choice.
std::vector<PortPair> Match(const std::vector<PortPair>& pairs) {
  std::vector<PortPair> matching;
  for (const PortPair& pair : pairs) {
    if (std::ranges::none_of(matching, std::bind_front(SharePort, std::cref(pair))))
      matching.push_back(pair);
  }
  return matching;
}

bool IsOnOffer(const wire::Ports& ports, const std::string& name) {
  return std::ranges::any_of(ports.ports(), [&](const WirePort& port) {
    return port.name() == name && !port.has_obstacle();
  });
}

}  // namespace

bool PortPair::IsFarWorseThan(const PortPair& other) const {
  const auto is_for_storage = [](const PortPair& pair) {
    return pair.ours.is_for_storage() || pair.theirs.is_for_storage();
  };
  if (is_for_storage(*this) != is_for_storage(other)) return is_for_storage(*this);
  return IsFarSlower(rated_gbps(), other.rated_gbps());
}

bool PortPair::is_possible() const {
  return !ours.has_obstacle() && !theirs.has_obstacle() && ours.link_layer() == theirs.link_layer();
}

std::string PortPair::Describe() const {
  return absl::StrCat(DescribePort(ours), " from the peer's ", DescribePort(theirs));
}

void Pairing::BeginSearch(wire::Ports ours, wire::Ports theirs) {
  ours_ = std::move(ours);
  theirs_ = std::move(theirs);
  while (theirs_.ports_size() > kMaxPeerPorts) theirs_.mutable_ports()->RemoveLast();
  for (WirePort& port : *theirs_.mutable_ports()) {
    port.set_rated_gbps(port.rated_gbps() > 0 ? port.rated_gbps() : 0);  // A NaN would not sort.
  }
  tried_.clear();
  std::erase_if(rails_, [&](const PortPair& rail) { return !Offers(rail.names()); });
  std::erase_if(sharers_, [this](const PortNames& pair) { return !IsRail(pair); });
}

std::vector<PortPair> Pairing::NextRound(absl::Time now) {
  const std::vector<std::string> ladder = Ladder();
  for (const std::string& transport : ladder) {
    if (auto round = ChooseRound(transport, now); !round.empty()) return round;
    const auto is_on_it = [&](const PortPair& rail) { return rail.ours.transport() == transport; };
    if (std::ranges::any_of(rails_, is_on_it)) return {};
  }
  // Every remaining pair has failed recently. Retry them anyway, worst transport first, since that
  // is the likeliest to work.
  for (const std::string& transport : std::views::reverse(ladder)) {
    if (auto round = ChooseRound(transport, absl::InfiniteFuture()); !round.empty()) return round;
  }
  return {};
}

std::vector<PortPair> Pairing::ChooseRound(const std::string& transport, absl::Time now) {
  std::set<PortNames>& tried = tried_[transport];
  std::vector<PortPair> candidates = RankPairs(transport);
  std::erase_if(candidates, [&](const PortPair& pair) {
    return !pair.is_possible() || Avoids(pair.names(), now) || tried.contains(pair.names()) ||
           IsRail(pair.names()) || IsOutclassed(pair);
  });
  if (candidates.empty()) return {};
  const PortPair best = std::ranges::max(candidates, [](const PortPair& a, const PortPair& b) {
    return a.IsFarWorseThan(b) || (!b.IsFarWorseThan(a) && a.rated_gbps() < b.rated_gbps());
  });
  std::erase_if(candidates, [&](const PortPair& pair) { return pair.IsFarWorseThan(best); });

  std::vector<PortPair> round;
  std::ranges::copy_if(candidates, std::back_inserter(round),
                       [this](const PortPair& pair) { return WouldAdd(pair); });
  if (tried.empty()) {
    round = Match(round);
  } else {
    std::ranges::stable_sort(round, {},
                             [this](const PortPair& pair) { return AvoidedUntil(pair.names()); });
  }
  if (tried.empty() || round.empty()) AddSharers(candidates, round);
  round.resize(std::min(round.size(), kMaxTriesOfTransport - tried.size()));
  for (const PortPair& pair : round) tried.insert(pair.names());
  return round;
}

// Adds to `round` a pair for each port that has no partner in a rail or in `round`. The partner is
// the least used port of the same subnet, or of any subnet if existing rails show that there is a
// router.
void Pairing::AddSharers(const std::vector<PortPair>& candidates, std::vector<PortPair>& round) {
  std::map<std::string, int> our_uses;
  std::map<std::string, int> their_uses;
  bool is_routed = false;
  for (const std::vector<PortPair>* pairs : {&rails_, &round}) {
    for (const PortPair& pair : *pairs) {
      ++our_uses[pair.ours.name()];
      ++their_uses[pair.theirs.name()];
      is_routed = is_routed || (pairs == &rails_ && pair.ours.subnet() != pair.theirs.subnet() &&
                                pair.ours.transport() == candidates.front().ours.transport());
    }
  }
  for (int uses = 1; uses <= kMaxSharers; ++uses) {
    for (const PortPair& pair : candidates) {
      int& ours = our_uses[pair.ours.name()];
      int& theirs = their_uses[pair.theirs.name()];
      if (std::min(ours, theirs) != 0 || std::max(ours, theirs) != uses ||
          (!is_routed && pair.ours.subnet() != pair.theirs.subnet())) {
        continue;
      }
      ++ours;
      ++theirs;
      sharers_.insert(round.emplace_back(pair).names());
    }
  }
}

bool Pairing::IsOutclassed(const PortPair& pair) const {
  return std::ranges::any_of(rails_, [&](const PortPair& rail) {
    return rail.ours.transport() == pair.ours.transport() && pair.IsFarWorseThan(rail);
  });
}

bool Pairing::WouldAdd(const PortPair& pair) const {
  return !IsOutclassed(pair) && std::ranges::none_of(rails_, [&](const PortPair& rail) {
    return SharePort(pair, rail) && !rail.IsFarWorseThan(pair) && !sharers_.contains(rail.names());
  });
}

void Pairing::OnPassed(const PortPair& pair) {
  if (const auto setback = setbacks_.find(pair.names()); setback != setbacks_.end()) {
    setback->second.cause = {};  // The pause is remembered, in case it flaps.
  }
  if (sharers_.contains(pair.names()) ? IsOutclassed(pair) : !WouldAdd(pair)) return;
  std::erase_if(rails_, [&](const PortPair& rail) {
    return rail.ours.transport() == pair.ours.transport() && rail.IsFarWorseThan(pair);
  });
  rails_.push_back(pair);
  if (!sharers_.contains(pair.names())) DropNeedlessSharers();
}

// Drops each shared rail whose ports both have partners of their own again.
void Pairing::DropNeedlessSharers() {
  std::set<std::string> ours;
  std::set<std::string> theirs;
  for (const PortPair& rail : rails_) {
    if (sharers_.contains(rail.names())) continue;
    ours.insert(rail.ours.name());
    theirs.insert(rail.theirs.name());
  }
  std::erase_if(rails_, [&](const PortPair& rail) {
    return sharers_.contains(rail.names()) && ours.contains(rail.ours.name()) &&
           theirs.contains(rail.theirs.name());
  });
}

// Whether ports share because something is down or has failed, and not because one node has more.
bool Pairing::SharesForNow(const std::vector<const PortPair*>& rails) const {
  const auto shares = [this](const PortPair* rail) { return sharers_.contains(rail->names()); };
  if (std::ranges::none_of(rails, shares)) return false;
  return std::ranges::any_of(AllPairs(rails.front()->ours.transport()), [&](const PortPair& pair) {
    return pair.theirs.has_obstacle() || (LastFailure(pair.names()) != nullptr && WouldAdd(pair));
  });
}

void Pairing::OnFailed(const PortNames& pair, Finding cause, absl::Time now) {
  std::erase_if(rails_, [&](const PortPair& rail) { return rail.names() == pair; });
  Setback& setback = setbacks_[pair];
  const bool forgiven = now > setback.until + kMemory;
  setback.pause = forgiven ? kFirstProbePause
                           : std::clamp(2 * setback.pause, kFirstProbePause, kLongestProbePause);
  setback.until = now + setback.pause;
  setback.cause = std::move(cause);
}

void Pairing::Forget(const std::string& our_port) {
  std::erase_if(rails_, [&](const PortPair& rail) { return rail.ours.name() == our_port; });
  std::erase_if(setbacks_, [&](const auto& entry) { return entry.first.first == our_port; });
}

void Pairing::Forget(const PortNames& pair) {
  std::erase_if(rails_, [&](const PortPair& rail) { return rail.names() == pair; });
  setbacks_.erase(pair);
  tried_.clear();  // So that a search which is under way starts again from its best guess.
}

absl::Time Pairing::AvoidedUntil(const PortNames& pair) const {
  const auto setback = setbacks_.find(pair);
  return setback == setbacks_.end() ? absl::InfinitePast() : setback->second.until;
}

bool Pairing::IsRail(const PortNames& pair) const {
  return std::ranges::count(rails_, pair, &PortPair::names) > 0;
}

bool Pairing::Offers(const PortNames& pair) const {
  return IsOnOffer(ours_, pair.first) && IsOnOffer(theirs_, pair.second);
}

std::vector<const PortPair*> Pairing::BestRails() const {
  std::vector<const PortPair*> best;
  for (const WirePort& port : ours_.ports()) {
    if (!best.empty() && port.transport() != best.front()->ours.transport()) break;
    for (const PortPair& rail : rails_) {
      if (rail.ours.name() == port.name()) best.push_back(&rail);
    }
  }
  return best;
}

bool Pairing::CouldBeBetter() const {
  const std::vector<const PortPair*> best = BestRails();
  size_t on_offer = 0;
  for (const std::string& transport : Ladder()) {
    on_offer += std::ranges::count_if(ours_.ports(), [&](const WirePort& port) {
      return port.transport() == transport && !port.has_obstacle() && !port.is_for_storage();
    });
    if (!best.empty() && transport == best.front()->ours.transport()) break;
  }
  const auto is_held_back = [](const PortPair* rail) {
    return rail->IsFarWorseThan({rail->ours, rail->ours}) || rail->ours.is_for_storage();
  };
  std::set<std::string> busy;
  for (const PortPair* rail : best) busy.insert(rail->ours.name());
  return on_offer > busy.size() || SharesForNow(best) || std::ranges::any_of(best, is_held_back);
}

std::vector<std::string> Pairing::Ladder() const {
  std::vector<std::string> ladder;
  for (const WirePort& port : ours_.ports()) {
    if (ladder.empty() || ladder.back() != port.transport()) ladder.push_back(port.transport());
  }
  return ladder;
}

std::vector<PortPair> Pairing::AllPairs(const std::string& transport) const {
  std::vector<PortPair> pairs;
  for (const WirePort& ours : ours_.ports()) {
    for (const WirePort& theirs : theirs_.ports()) {
      if (ours.transport() == transport && theirs.transport() == transport)
        pairs.push_back({ours, theirs});
    }
  }
  return pairs;
}

std::vector<PortPair> Pairing::RankPairs(const std::string& transport) const {
  std::vector<PortPair> pairs = AllPairs(transport);
  // With nothing else to go by, ports of the same name are the likeliest to be cabled alike.
  std::ranges::stable_sort(pairs, std::greater(), [](const PortPair& pair) {
    return std::tuple(pair.ours.subnet() == pair.theirs.subnet(), pair.rated_gbps(),
                      pair.ours.name() == pair.theirs.name());
  });
  return pairs;
}

const Finding* Pairing::LastFailure(const PortNames& pair) const {
  const auto found = setbacks_.find(pair);
  return found == setbacks_.end() || found->second.cause == Finding() ? nullptr
                                                                      : &found->second.cause;
}

}  // namespace rdmad::fabric
