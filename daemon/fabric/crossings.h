#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/fabric/pairing.h"

namespace rdmad::fabric {

// Decides which *crossings* to make with one peer. It does no I/O.
//
// A pairing gives each port about one partner, so it joins a local GPU to only one of the peer's
// GPUs. A crossing is an extra rail, from a port beside the GPU that is reading to a port beside
// another of the peer's GPUs. Many fabrics isolate their rails from each other, and a failed trial
// takes about a second. So until one crossing has passed, crossings are tried one at a time, with
// exponential back-off.
class Crossings {
 public:
  // The pairs to try now, concurrently, for the GPU whose nearest ports are `ours`.
  std::vector<PortPair> NextRound(const Pairing& pairing, const std::vector<std::string>& ours,
                                  absl::Time now);

  void OnPassed(const PortPair& pair);
  void OnFailed(const PortNames& pair, absl::Time now);

  // Forgets a port's or a pair's rails and failures, as when a port is reopened.
  void Forget(const std::string& our_port);
  void Forget(const PortNames& pair);

  // Forgets the crossings that the pairing itself now has, or whose ports have gone or are not
  // worth using.
  void Prune(const Pairing& pairing);

  bool IsRail(const PortNames& pair) const;

  // Whether the pair is so likely to pass that a transfer should wait for its trial.
  bool IsLikely(const PortNames& pair) const {
    return fabric_allows_ ? !setbacks_.contains(pair) : setbacks_.empty();
  }

  // The pointers are valid until this object changes.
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
