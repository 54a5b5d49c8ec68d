#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/fabric/pairing.h"

namespace rdmad::fabric {

// Decides which *crossings* to make with one peer. It does no I/O.
//
// A pairing gives each port about one partner, so it joins a GPU here to only one of the peer's. A
// crossing is one more rail, from a port beside a GPU that is reading to a port beside another of
// the peer's GPUs. Many fabrics keep their rails apart, and take a second to say so. So until one
// crossing has passed, they are tried one at a time, and ever more rarely.
class Crossings {
 public:
  // The pairs to try now, all at once, for the GPU that `ours` are beside.
  std::vector<PortPair> NextRound(const Pairing& pairing, const std::vector<std::string>& ours,
                                  absl::Time now);

  void OnPassed(const PortPair& pair);
  void OnFailed(const PortNames& pair, absl::Time now);

  // For when a port is new, and the past says nothing about it.
  void Forget(const std::string& our_port);
  void Forget(const PortNames& pair);

  // Forgets those that the pairing now has, or whose ports have gone or are not worth using.
  void Prune(const Pairing& pairing);

  bool IsRail(const PortNames& pair) const;

  // Whether a trial of it is worth holding a transfer back for.
  bool IsLikely(const PortNames& pair) const {
    return fabric_allows_ ? !setbacks_.contains(pair) : setbacks_.empty();
  }

  // They are valid until this changes.
  std::vector<const PortPair*> Rails() const;

 private:
  struct Setback {
    void Extend(absl::Time now);

    absl::Duration pause;
    absl::Time until = absl::InfinitePast();
  };

  std::map<PortNames, PortPair> rails_;
  std::map<PortNames, Setback> setbacks_;
  std::set<PortNames> being_tried_;
  bool fabric_allows_ = false;
  Setback scouting_;
};

}  // namespace rdmad::fabric
