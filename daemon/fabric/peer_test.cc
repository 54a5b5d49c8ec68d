#include "daemon/fabric/peer_test.h"

#include <utility>

#include "common/text.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/fabric/reports.h"

namespace rdmad::fabric {
namespace {

// High, because a pair with no route between its ports blocks a worker for a second.
constexpr size_t kTrialsAtOnce = 100;

}  // namespace

PeerTest::PeerTest(const Dependencies& deps, rpc::Peer peer, LocalPorts ports,
                   absl::Duration measure_for, Reply<v1::TestPeerResponse> done)
    : Activity(deps.fabric.mailbox()),
      deps_(deps),
      peer_(std::move(peer)),
      ports_(std::move(ports)),
      measure_for_(measure_for),
      done_(std::move(done)) {
  wire::Request hello;
  hello.mutable_hello();
  deps_.peers.Call(peer_, std::move(hello),
                   IfOk<wire::Response>(
                       [this](const wire::Response& response) { TryAllPairs(response.ports()); }));
}

void PeerTest::TryAllPairs(const wire::Ports& theirs) {
  peer_ = {theirs.node(), peer_.address, theirs.incarnation()};
  Pairing pairing;
  pairing.BeginSearch(ToWire(ports_), theirs);
  theirs_ = pairing.theirs();
  std::vector<PortPair> possible;
  for (const std::string& transport : pairing.Ladder()) {
    for (const PortPair& pair : pairing.AllPairs(transport)) {
      pairs_.push_back(pair);
      if (pair.is_possible()) {
        possible.push_back(pair);
      } else {
        failed_[pair.names()] = ExplainImpossible(peer_.node, pair);
      }
    }
  }
  const bool measure = measure_for_ > absl::ZeroDuration();
  Try(possible, absl::ZeroDuration(), measure ? &PeerTest::Measure : &PeerTest::Finish);
}

void PeerTest::Try(const std::vector<PortPair>& pairs, absl::Duration measure_for,
                   void (PeerTest::*next)()) {
  std::vector<Trial::Spec> specs;
  specs.reserve(pairs.size());
  for (const PortPair& pair : pairs) {
    specs.push_back(
        Trial::WithPeer(deps_, peer_, ports_, pair, /*link=*/std::nullopt, measure_for));
  }
  trials_ = std::make_unique<Trials>(
      mailbox(), std::move(specs), measure_for > absl::ZeroDuration() ? 1 : kTrialsAtOnce,
      IfOk<Trials::Outcomes>([this, pairs, next](const Trials::Outcomes& outcomes) {
        OnTried(pairs, outcomes);
        (this->*next)();
      }));
}

void PeerTest::OnTried(const std::vector<PortPair>& pairs, const Trials::Outcomes& outcomes) {
  for (size_t i = 0; i < pairs.size(); ++i) {
    const PortPair& pair = pairs[i];
    if (outcomes[i].ok()) {
      passed_[pair.names()] = *outcomes[i];
      deps_.fabric.Send(&Fabric::OnPortProved, pair.ours.name());
    } else {
      passed_.erase(pair.names());
      failed_[pair.names()] = Finding::Of(WithContext(outcomes[i].status(), pair.Describe()));
    }
  }
}

Pairing PeerTest::Replay(const wire::Ports& ours) const {
  Pairing pairing;
  pairing.BeginSearch(ours, theirs_);
  for (auto round = pairing.NextRound(Now()); !round.empty(); round = pairing.NextRound(Now())) {
    for (const PortPair& pair : round) {
      if (passed_.contains(pair.names())) {
        pairing.OnPassed(pair);
      } else {
        pairing.OnFailed(pair.names(), failed_.at(pair.names()), Now());
      }
    }
  }
  return pairing;
}

void PeerTest::Measure() {
  const wire::Ports all = ToWire(ports_);
  std::vector<PortPair> rails;
  for (const std::string& transport : Replay(all).Ladder()) {
    wire::Ports only;
    for (const WirePort& port : all.ports()) {
      if (port.transport() == transport) *only.add_ports() = port;
    }
    const Pairing pairing = Replay(only);
    for (const PortPair* rail : pairing.BestRails()) rails.push_back(*rail);
  }
  pairs_ = rails;
  Try(rails, measure_for_, &PeerTest::Finish);
}

void PeerTest::Finish() {
  v1::TestPeerResponse response;
  response.set_address(peer_.address);
  *response.mutable_route() = DescribeRoute(peer_.node, Replay(ToWire(ports_)), passed_);
  for (const PortPair& pair : pairs_) {
    const auto use = passed_.find(pair.names());
    v1::Rail& entry = *response.add_pairs();
    entry = DescribePair(pair, use == passed_.end() ? nullptr : &use->second);
    if (use == passed_.end()) *entry.add_findings() = ToApi(failed_.at(pair.names()));
  }
  done_(std::move(response));
}

void PeerTest::OnError(const absl::Status& error) {
  done_(
      WithContext(error, "cannot test " + Quote(peer_.node.empty() ? peer_.address : peer_.node)));
}

}  // namespace rdmad::fabric
