#include "daemon/transfer/fabric.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/log.h"
#include "daemon/transfer/device.h"
#include "daemon/transfer/link.h"

namespace rdmad {
namespace {

constexpr size_t kMaxIncoming = 65'536;

using PortNames = absl::StatusOr<std::vector<std::string>>;

std::string Describe(const LocalPort& port) {
  return Printable(port.verdict.ok() ? port.port->info().detail : port.verdict.message());
}

void LogVerdict(const LocalPort& port) {
  LogInfo("%s is %s: %s", port.name, port.verdict.ok() ? "usable" : "not usable", Describe(port));
}

}  // namespace

Fabric::Fabric(const NodeContext& context, Transports transports)
    : Actor(context.fabric),
      context_(context),
      transports_(std::move(transports)),
      supervisor_(mailbox()) {
  const auto discover = [all = transports_] {
    std::vector<PortNames> names;
    names.reserve(all.size());
    for (const std::shared_ptr<Transport>& transport : all) names.push_back(transport->Discover());
    return names;
  };
  Offload(Work::kBlocking, discover,
          IfOk<std::vector<PortNames>>([this](const auto& names) { StartDevices(names); }));
}

template <typename Method, typename... Args>
bool Fabric::Deferred(Method method, Args&... args) {
  if (!Starting()) return false;
  deferred_.push_back([this, method, ... args = std::move(args)]() mutable {
    (this->*method)(std::move(args)...);
  });
  return true;
}

bool Fabric::Starting() const { return !discovered_ || !unproved_.empty(); }

void Fabric::StartDevices(const std::vector<PortNames>& discovered) {
  for (size_t i = 0; i < transports_.size(); ++i) {
    const std::shared_ptr<Transport>& transport = transports_[i];
    if (!discovered[i].ok()) {
      LogVerdict(ports_.emplace_back(
          LocalPort{transport->name(), transport->name(), discovered[i].status()}));
      continue;
    }
    for (const std::string& name : *discovered[i]) {
      ports_.push_back({transport->name(), name, Unavailable("not proved yet")});
      unproved_.insert(name);
      const ActorRef<Device> device(runtime(), "device/" + name);
      supervisor_.Start(device.mailbox(), OnFailure::kKeepRestarting,
                        [this, device, transport, name] {
                          return std::make_unique<Device>(context_, device, transport, name);
                        });
    }
  }
  discovered_ = true;
  RunDeferred();
}

void Fabric::RunDeferred() {
  if (Starting()) return;
  for (Task& task : std::exchange(deferred_, {})) std::move(task)();
}

void Fabric::OnPortChanged(LocalPort changed) {
  changed.verdict = WithContext(changed.verdict, changed.name);
  LocalPort& port = *std::ranges::find(ports_, changed.name, &LocalPort::name);
  if (port.verdict != changed.verdict) LogVerdict(changed);
  if (port.port != changed.port) {
    // Links start again with the new set of ports.
    for (const auto& [node, link] : std::exchange(links_, {})) {
      supervisor_.Stop(link.address.mailbox()->name());
    }
    std::erase_if(incoming_,
                  [&](const auto& entry) { return std::get<2>(entry.first) == port.name; });
  }
  port = std::move(changed);
  unproved_.erase(port.name);
  RunDeferred();
}

void Fabric::OnMembersChanged(const MembersRef& members) {
  // A reader may connect just before this node hears that it joined, so only a departure counts.
  const auto left = [&](const wire::Process& process) {
    return members_->Find(process) != nullptr && members->Find(process) == nullptr;
  };
  std::erase_if(incoming_, [&](const auto& entry) { return left(entry.second.reader); });
  std::erase_if(links_, [&](const auto& entry) {
    if (left(entry.second.peer)) supervisor_.Stop(entry.second.address.mailbox()->name());
    return left(entry.second.peer);
  });
  members_ = members;
}

void Fabric::FindRail(const wire::Process& holder, Reply<RailRef> reply) {
  if (Deferred(&Fabric::FindRail, holder, reply)) return;
  const wire::Member* member = members_->Find(holder);
  if (member == nullptr) return reply(NotFound("it has died, restarted or left the cluster"));
  auto link = links_.find(holder.node());
  if (link == links_.end()) {
    const ActorRef<Link> address(runtime(), "link/" + holder.node());
    link = links_.emplace(holder.node(), OpenLink{holder, address}).first;
    supervisor_.Start(address.mailbox(), OnFailure::kKeepRestarting,
                      [this, address, peer = Peer{holder.node(), member->address()}] {
                        return std::make_unique<Link>(context_, address, peer, ports_);
                      });
  }
  link->second.address.Send(&Link::FindRail, std::move(reply));
}

void Fabric::OnRailFailed(const wire::Process& holder, const RailRef& rail,
                          const absl::Status& cause) {
  if (const auto link = links_.find(holder.node()); link != links_.end()) {
    link->second.address.Send(&Link::OnRailFailed, rail, cause);
  }
}

void Fabric::Hello(const wire::Process& from, const wire::Hello& request,
                   Reply<wire::Response> reply) {
  if (Deferred(&Fabric::Hello, from, request, reply)) return;
  wire::Response response;
  for (const LocalPort& port : ports_) {
    wire::Ports::Port& entry = *response.mutable_ports()->add_ports();
    entry.set_transport(port.transport);
    entry.set_name(port.name);
    if (port.verdict.ok()) {
      entry.set_link_layer(port.port->info().link_layer);
      entry.set_subnet(port.port->info().subnet);
    } else {
      entry.set_error(Describe(port));
    }
  }
  reply(std::move(response));
}

void Fabric::Connect(const wire::Process& from, const wire::Connect& request,
                     Reply<wire::Response> reply) {
  const absl::StatusOr<const LocalPort*> found = UsablePort(request.holder_port());
  if (!found.ok()) return reply(found.status());
  if (incoming_.size() >= kMaxIncoming)
    return reply(ResourceExhausted("it has too many connections"));
  const LocalPort& port = **found;
  auto on_accepted = [this, from, key = std::tuple(from.node(), request.reader_port(), port.name),
                      probe = port.probe.remote,
                      reply = std::move(reply)](absl::StatusOr<Accepted> accepted) mutable {
    if (!accepted.ok()) return reply(WithContext(accepted.status(), "on the holder"));
    incoming_[key] = {from, std::move(accepted->hold)};
    wire::Response response;
    response.mutable_connected()->set_holder_address(accepted->address);
    ToWire(probe, *response.mutable_connected()->mutable_probe());
    reply(std::move(response));
  };
  Offload(
      Work::kBlocking,
      [nic = port.port, address = request.reader_address()] { return nic->Accept(address); },
      Then<Accepted>(std::move(on_accepted)));
}

void Fabric::FindPort(const std::string& name, Reply<std::shared_ptr<Port>> reply) {
  const absl::StatusOr<const LocalPort*> found = UsablePort(name);
  if (!found.ok()) return reply(found.status());
  reply((*found)->port);
}

absl::StatusOr<const LocalPort*> Fabric::UsablePort(const std::string& name) const {
  const auto found = std::ranges::find(ports_, name, &LocalPort::name);
  if (found == ports_.end()) return Unavailable("the holder has no port %s", Quote(name));
  if (!found->verdict.ok()) return Unavailable("on the holder, %s", found->verdict.message());
  return &*found;
}

void Fabric::ListDevices(Reply<v1::ListDevicesResponse> reply) {
  if (Deferred(&Fabric::ListDevices, reply)) return;
  v1::ListDevicesResponse response;
  for (const LocalPort& port : ports_) {
    v1::ListDevicesResponse::Device& device = *response.add_devices();
    device.set_name(port.name);
    device.set_transport(port.transport);
    device.set_usable(port.verdict.ok());
    device.set_detail(Describe(port));
  }
  reply(std::move(response));
}

void Fabric::ListPeers(Reply<v1::ListPeersResponse> reply) {
  using Row = v1::ListPeersResponse::Peer;
  std::map<std::string, wire::Member> peers = members_->by_name;
  peers.erase(context_.config.name);
  std::vector<Reply<Row>> rows =
      Gather(peers.size(), std::move(reply).From<std::vector<Row>>([](const std::vector<Row>& all) {
        v1::ListPeersResponse response;
        response.mutable_peers()->Add(all.begin(), all.end());
        return response;
      }));
  for (size_t i = 0; const auto& [name, member] : peers) {
    Row row;
    row.set_address(member.address());
    row.mutable_route()->set_node(name);
    FindRail(member.process(),
             Reply<RailRef>([row, done = std::move(rows[i++])](auto rail) mutable {
               if (rail.ok()) {
                 *row.mutable_route() = DescribeRoute(row.route().node(), **rail);
               } else {
                 row.mutable_route()->set_reason(Printable(rail.status().message()));
               }
               done(std::move(row));
             }));
  }
}

void Fabric::Report(Reply<StatusReport> reply) {
  StatusReport report;
  if (Starting()) report.set_waiting_for("testing this node's ports");
  ReportChildren(supervisor_, report);
  reply(std::move(report));
}

}  // namespace rdmad
