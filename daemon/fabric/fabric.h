#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "daemon/actor/supervisor.h"
#include "daemon/catalog/view.h"
#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/hardware_check.h"
#include "daemon/fabric/rail.h"
#include "daemon/metrics/status_report.h"

namespace rdmad::fabric {

using Discovered = absl::StatusOr<std::vector<PortInfo>>;
using FoundPorts = std::vector<absl::StatusOr<std::shared_ptr<Port>>>;

class Link;
class PeerTest;

// Best first.
using Transports = std::vector<std::shared_ptr<Transport>>;

// Supervises a device for each port and a link for each peer that is read from, and holds this
// node's end of the connections that peers read through.
class Fabric final : public Actor {
 public:
  Fabric(const Dependencies& deps, Transports transports);
  ~Fabric() override;

  void OnPortChanged(LocalPort changed);
  // The port failed its loopback test, but has worked with a peer.
  void OnPortProved(const std::string& name);
  void ClosePort(std::shared_ptr<Port> port);
  void OnMembersChanged(const catalog::MembersRef& members);

  // The reader's side. FindRoute gives NOT_FOUND if that incarnation of the holder has gone. `gpu`
  // is as in Link::FindRoute.
  void FindRoute(const wire::Process& holder, const std::string& gpu, Reply<Route> reply);
  void OnRailFailed(const wire::Process& holder, const RailRef& rail, const absl::Status& cause);
  void OnRailsUsed(const wire::Process& holder, std::vector<RailUse> uses);

  // The holder's side.
  void Hello(const wire::Process& from, const wire::Hello& request, Reply<wire::Response> reply);
  void Connect(const wire::Process& from, const wire::Connect& request,
               Reply<wire::Response> reply);
  void Disconnect(const wire::Process& from, const wire::Disconnect& request,
                  Reply<wire::Response> reply);
  void FindPorts(const std::vector<wire::Read::End>& ends, Reply<FoundPorts> reply);

  void ListDevices(Reply<v1::ListDevicesResponse> reply);
  void ListPeers(Reply<v1::ListPeersResponse> reply);
  void TestGpus(Reply<v1::TestGpusResponse> reply);
  void Report(Reply<metrics::StatusReport> reply);

  // `peer` is a member's name, or any daemon's address.
  void TestPeer(const std::string& peer, absl::Duration measure_for,
                Reply<v1::TestPeerResponse> reply);

 private:
  struct OpenLink {
    wire::Process peer;
    ActorRef<Link> address;
    LinkId id = {};
    absl::Time idle_at = absl::InfinitePast();
    Timer idle;
  };
  // A row of `rdmactl peers` that is waiting for its turn.
  struct PeerQuery {
    wire::Member member;
    Reply<v1::Route> reply;
  };

  struct IncomingKey {
    std::string reader_node;
    std::string reader_port;
    std::string our_port;
    uint64_t temporary = 0;

    auto operator<=>(const IncomingKey&) const = default;
  };
  struct Incoming {
    wire::Process reader;
    uint64_t link = 0;
    std::shared_ptr<void> connection;
    std::shared_ptr<void> pattern;
    Timer trial_over;
  };

  void StartDevices(const std::vector<Discovered>& discovered);
  // Starts a device for each port that is new. A transport with no port gets a stand-in, which says
  // why.
  void OnDiscovered(const std::shared_ptr<Transport>& transport, const Discovered& found);
  // Keeps `ports_` in the order of the transports.
  void AddPort(LocalPort port);
  void DiscoverLater(const std::shared_ptr<Transport>& transport);
  bool Starting() const;
  // Does nothing until every port has a first verdict.
  void OnVerdictsChanged();
  LocalPort* Find(const std::string& name);
  absl::StatusOr<const LocalPort*> FindOnOffer(const std::string& name);
  absl::StatusOr<std::shared_ptr<Port>> FindPort(const wire::Read::End& end);
  void AssignRoles();
  absl::StatusOr<OpenLink*> LinkTo(const wire::Process& holder);
  void CloseLinkIfIdleAt(const std::string& node, absl::Time time);
  void CloseLink(const std::string& node);
  void DescribeNextPeers();
  void OnPeerDescribed(const std::string& node);
  void DescribePeer(const wire::Member& member, Reply<v1::Route> reply);
  void EndTrial(const IncomingKey& key);

  // Defers a message until every port has its first verdict. Returns whether it was deferred.
  template <typename Method, typename... Args>
  bool Deferred(Method method, Args&... args);

  const Dependencies deps_;
  const Transports transports_;
  bool discovered_ = false;
  LocalPorts ports_;
  std::set<std::string> untested_;
  std::map<std::string, Timer> rediscoveries_;  // By transport.
  HardwareCheck hardware_{deps_};
  std::vector<Task> deferred_;
  catalog::MembersRef members_ = std::make_shared<catalog::Members>();
  std::map<std::string, OpenLink> links_;     // By node.
  std::map<IncomingKey, Incoming> incoming_;  // A new connection replaces the old.
  std::deque<PeerQuery> peer_queries_;
  size_t peers_being_described_ = 0;
  std::deque<std::string> described_;  // The last few nodes, oldest first.
  std::map<uint64_t, std::unique_ptr<PeerTest>> peer_tests_;
  uint64_t peer_tests_started_ = 0;
  Supervisor supervisor_;
};

}  // namespace rdmad::fabric
