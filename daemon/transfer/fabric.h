#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "daemon/actor/supervisor.h"
#include "daemon/catalog/view.h"
#include "daemon/node_context.h"
#include "daemon/status_report.h"
#include "daemon/transfer/rail.h"

namespace rdmad {

class Link;

// Best first.
using Transports = std::vector<std::shared_ptr<Transport>>;

// Supervises a device for each port and a link for each peer that is read from, and holds this
// node's end of the connections that peers read through.
class Fabric final : public Actor {
 public:
  Fabric(const NodeContext& context, Transports transports);

  void OnPortChanged(LocalPort changed);
  void OnMembersChanged(const MembersRef& members);

  // For reading. NOT_FOUND if that life of the peer is over.
  void FindRail(const wire::Process& holder, Reply<RailRef> reply);
  void OnRailFailed(const wire::Process& holder, const RailRef& rail, const absl::Status& cause);

  // For being read from.
  void Hello(const wire::Process& from, const wire::Hello& request, Reply<wire::Response> reply);
  void Connect(const wire::Process& from, const wire::Connect& request,
               Reply<wire::Response> reply);
  void FindPort(const std::string& name, Reply<std::shared_ptr<Port>> reply);

  void ListDevices(Reply<v1::ListDevicesResponse> reply);
  void ListPeers(Reply<v1::ListPeersResponse> reply);
  void Report(Reply<StatusReport> reply);

 private:
  struct OpenLink {
    wire::Process peer;
    ActorRef<Link> address;
  };
  struct Incoming {
    wire::Process reader;
    std::shared_ptr<void> hold;
  };

  void StartDevices(const std::vector<absl::StatusOr<std::vector<std::string>>>& discovered);
  bool Starting() const;
  void RunDeferred();
  absl::StatusOr<const LocalPort*> UsablePort(const std::string& name) const;

  // Puts a message off until every port has a first verdict, and returns whether it did.
  template <typename Method, typename... Args>
  bool Deferred(Method method, Args&... args);

  const NodeContext& context_;
  const Transports transports_;
  bool discovered_ = false;
  LocalPorts ports_;
  std::set<std::string> unproved_;
  std::vector<Task> deferred_;
  MembersRef members_ = std::make_shared<Members>();
  std::map<std::string, OpenLink> links_;  // By node.
  // By the reader's node, its port and ours. A new connection replaces the one before.
  std::map<std::tuple<std::string, std::string, std::string>, Incoming> incoming_;
  Supervisor supervisor_;
};

}  // namespace rdmad
