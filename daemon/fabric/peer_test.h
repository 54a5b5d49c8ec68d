#pragma once

#include <map>
#include <memory>
#include <vector>

#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/trial.h"

namespace rdmad::fabric {

// Answers a client's TestPeer. It tries every pair of ports with the peer, on temporary connections
// that do not disturb the link, and works out the route as the link would. If asked, it then
// measures the rails of every transport, one at a time.
class PeerTest final : public Activity {
 public:
  PeerTest(const Dependencies& deps, rpc::Peer peer, LocalPorts ports, absl::Duration measure_for,
           Reply<v1::TestPeerResponse> done);

 private:
  void TryAllPairs(const wire::Ports& theirs);
  void OnTried(const std::vector<PortPair>& pairs, const Trials::Outcomes& outcomes);
  Pairing Replay(const wire::Ports& ours) const;
  void Measure();
  void Finish();
  void Try(const std::vector<PortPair>& pairs, absl::Duration measure_for,
           void (PeerTest::*next)());
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  rpc::Peer peer_;
  const LocalPorts ports_;
  const absl::Duration measure_for_;
  Reply<v1::TestPeerResponse> done_;
  wire::Ports theirs_;
  std::vector<PortPair> pairs_;
  std::map<PortNames, RailUse> passed_;
  std::map<PortNames, Finding> failed_;
  std::unique_ptr<Trials> trials_;
};

}  // namespace rdmad::fabric
