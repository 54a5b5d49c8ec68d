#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "daemon/wire/peer.pb.h"
#include "transports/finding.h"

namespace rdmad::fabric {

using WirePort = wire::Ports::Port;
using PortNames = std::pair<std::string, std::string>;  // Ours, and the peer's.

// One of our ports with one of a peer's, on the same transport.
struct PortPair {
  WirePort ours;
  WirePort theirs;

  PortNames names() const { return {ours.name(), theirs.name()}; }
  double rated_gbps() const { return std::min(ours.rated_gbps(), theirs.rated_gbps()); }

  // Whether this pair should be used only if `other` does not work, because it has a storage port
  // or is far slower.
  bool IsFarWorseThan(const PortPair& other) const;

  // Both ports are on offer, and have the same link layer.
  bool is_possible() const;

  // "mlx5_2:1 (10.1.0.5 on eth2) from the peer's mlx5_5:1 (10.2.0.7 on eth5)"
  std::string Describe() const;
};

// Decides which pairs of ports to try with one peer, and which to use. It does no I/O, so the
// daemon's links and `rdmactl doctor` reach the same verdict from the same outcomes.
//
// A search goes in rounds down the *ladder*, which is the list of transports, best first. On each
// transport it first tries its best guess at a one-to-one matching, by subnet, and then every pair
// of the ports that are left over. Names and positions only break ties. A port that can have no
// partner to itself, as when one node has more ports, shares a partner.
class Pairing {
 public:
  // `ours` has the best transport first. Rails whose ports have gone are forgotten.
  void BeginSearch(wire::Ports ours, wire::Ports theirs);

  // The pairs to try next, concurrently. An empty list ends the search.
  std::vector<PortPair> NextRound(absl::Time now);

  // Makes a rail of a pair that passed, unless its ports already have better partners. This may
  // drop rails that are far slower.
  void OnPassed(const PortPair& pair);

  // The pair is avoided for a while, which doubles each time.
  void OnFailed(const PortNames& pair, Finding cause, absl::Time now);

  // Forgets a port's or a pair's rails and failures, as when a port is reopened.
  void Forget(const std::string& our_port);
  void Forget(const PortNames& pair);

  bool IsRail(const PortNames& pair) const;
  bool Offers(const PortNames& pair) const;
  bool Avoids(const PortNames& pair, absl::Time now) const { return now < AvoidedUntil(pair); }

  // The rails of the best transport that has any. The pointers are valid until this object changes.
  std::vector<const PortPair*> BestRails() const;

  // Whether another search might improve BestRails: a usable port is idle, has a far worse partner,
  // or shares a partner because of a failure.
  bool CouldBeBetter() const;

  const wire::Ports& ours() const { return ours_; }
  const wire::Ports& theirs() const { return theirs_; }
  std::vector<std::string> Ladder() const;
  std::vector<PortPair> AllPairs(const std::string& transport) const;
  std::vector<PortPair> RankPairs(const std::string& transport) const;  // Likeliest first.
  const Finding* LastFailure(const PortNames& pair) const;

 private:
  struct Setback {
    Finding cause;
    absl::Duration pause;
    absl::Time until;
  };

  std::vector<PortPair> ChooseRound(const std::string& transport, absl::Time now);
  absl::Time AvoidedUntil(const PortNames& pair) const;
  bool WouldAdd(const PortPair& pair) const;
  void DropNeedlessSharers();
  bool SharesForNow(const std::vector<const PortPair*>& rails) const;
  bool IsOutclassed(const PortPair& pair) const;
  void AddSharers(const std::vector<PortPair>& candidates, std::vector<PortPair>& round);

  wire::Ports ours_;
  wire::Ports theirs_;
  std::vector<PortPair> rails_;
  std::map<PortNames, Setback> setbacks_;
  std::set<PortNames> sharers_;  // Rails, and pairs being tried, that share a port with another.
  std::map<std::string, std::set<PortNames>> tried_;  // In this search, by transport.
};

}  // namespace rdmad::fabric
