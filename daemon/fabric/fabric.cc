#include "daemon/fabric/fabric.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/host_port.h"
#include "daemon/base/log.h"
#include "daemon/fabric/device.h"
#include "daemon/fabric/gpu_examination.h"
#include "daemon/fabric/link.h"
#include "daemon/fabric/messages.h"
#include "daemon/fabric/peer_test.h"
#include "daemon/fabric/reports.h"
#include "daemon/gpu/gpus.h"
#include "transports/probe.h"

namespace rdmad::fabric {
namespace {

constexpr const char* kDiscoveryStep = "look for devices";

constexpr size_t kMaxIncoming = 65'536;
constexpr size_t kMaxPeerTests = 4;
constexpr size_t kMaxPeerQueries = 16'384;

// Longer than any trial takes, measuring included.
constexpr absl::Duration kTrialLifetime = absl::Seconds(45);

// `rdmactl peers` connects to every member. It does so this many at a time, and keeps only this
// many of the links that no transfer has used (BOUNDED).
constexpr size_t kPeersDescribedAtOnce = 16;

// An idle link is closed after this long. It exceeds a training step, so that a loop keeps its
// links.
constexpr absl::Duration kLinkLifetime = absl::Hours(1);

// Discovery reads sysfs for every device, so it is frequent only while the node has no RDMA port.
constexpr absl::Duration kRediscoveryInterval = absl::Seconds(1);
constexpr absl::Duration kIdleRediscoveryInterval = absl::Seconds(10);

// Blocks. The PCI topology is slow to read, so it is read only when a new NIC appears.
Discovered DiscoverPorts(Transport& transport, gpu::Gpus& gpus,
                         const std::set<std::string>& known) {
  Discovered found = transport.Discover();
  const auto is_new_nic = [&](const PortInfo& port) {
    return !port.pci_address.empty() && !known.contains(port.name);
  };
  if (found.ok() && std::ranges::any_of(*found, is_new_nic)) gpus.proximity().Load();
  return found;
}

// Whether the entry only says why its transport has no port.
bool IsStandIn(const LocalPort& port) {
  return port.tried == std::vector<std::string>{kDiscoveryStep};
}

// Whether the transport has yet to learn what ports it has.
bool IsTooEarly(const Discovered& found) {
  return !found.ok() && Finding::Of(found.status()).problem == Problem::kLibfabricSlow;
}

void LogVerdict(const LocalPort& port) {
  if (!port.verdict.ok()) {
    return LogInfo("%s is not usable: %s", port.info.name, Finding::Of(port.verdict).ToString());
  }
  LogInfo("%s is usable: %s", port.info.name, port.info.detail);
  for (const Finding& finding : port.info.findings) {
    if (TextOf(finding.problem).severity == Severity::kNote) continue;
    LogWarning("%s: %s", port.info.name, finding.ToString());
  }
}

wire::Response Refusal(const absl::Status& cause) {
  wire::Response response;
  *response.mutable_connected()->mutable_obstacle() = ToWire(Finding::Of(cause));
  return response;
}

}  // namespace

Fabric::Fabric(const Dependencies& deps, Transports transports)
    : Actor(deps.fabric), deps_(deps), transports_(std::move(transports)), supervisor_(mailbox()) {
  const auto discover = [all = transports_, gpus = deps.gpus] {
    std::vector<Discovered> found;
    found.reserve(all.size());
    for (const auto& transport : all) found.push_back(DiscoverPorts(*transport, *gpus, {}));
    return found;
  };
  Offload(Work::kBlocking, discover,
          IfOk<std::vector<Discovered>>([this](const auto& found) { StartDevices(found); }));
}

Fabric::~Fabric() = default;

template <typename Method, typename... Args>
bool Fabric::Deferred(Method method, Args&... args) {
  if (!Starting()) return false;
  deferred_.push_back([this, method, ... args = std::move(args)]() mutable {
    (this->*method)(std::move(args)...);
  });
  return true;
}

bool Fabric::Starting() const { return !discovered_ || !untested_.empty(); }

void Fabric::StartDevices(const std::vector<Discovered>& discovered) {
  for (size_t i = 0; i < transports_.size(); ++i) OnDiscovered(transports_[i], discovered[i]);
  discovered_ = true;
  OnVerdictsChanged();
}

void Fabric::OnDiscovered(const std::shared_ptr<Transport>& transport, const Discovered& found) {
  const std::string name = transport->name();
  std::erase_if(ports_, [&](const LocalPort& port) {
    return port.transport == name && IsStandIn(port) && port.verdict != found.status();
  });
  if (found.ok()) {
    for (const PortInfo& info : *found) {
      if (Find(info.name) != nullptr) continue;
      AddPort({name, info, Unavailable("not tested yet")});
      if (!discovered_) untested_.insert(info.name);  // A late port holds up no transfer.
      const ActorRef<Device> device(runtime(), "device/" + info.name);
      supervisor_.Start(device.mailbox(), OnFailure::kKeepRestarting,
                        [this, device, transport, info] {
                          return std::make_unique<Device>(deps_, device, transport, info);
                        });
    }
  } else if (std::ranges::count(ports_, name, &LocalPort::transport) == 0) {
    const LocalPort stand_in = {name, {name}, found.status(), {kDiscoveryStep}};
    LogVerdict(stand_in);
    AddPort(stand_in);
  }
  // Keep looking even after a port is found: a driver that loads late adds its devices one by one.
  if (IsTooEarly(found) || (deps_.required.rdma && DrivesNics(name))) DiscoverLater(transport);
}

void Fabric::AddPort(LocalPort port) {
  const auto rank = [this](const LocalPort& local) {
    return std::ranges::find(transports_, local.transport, &Transport::name);
  };
  const auto place = std::ranges::upper_bound(ports_, rank(port), {}, rank);
  ports_.insert(place, std::move(port));
}

void Fabric::DiscoverLater(const std::shared_ptr<Transport>& transport) {
  using Answer = std::optional<Discovered>;  // Wrapped, to tell its errors from a full queue's.
  const auto on_answer = [this, transport](const absl::StatusOr<Answer>& answer) {
    if (!answer.ok() || IsTooEarly(**answer)) return DiscoverLater(transport);
    OnDiscovered(transport, **answer);
    OnVerdictsChanged();
  };
  std::set<std::string> known;
  for (const LocalPort& port : ports_) known.insert(port.info.name);
  const auto discover = [transport, gpus = deps_.gpus, known] {
    return Answer(DiscoverPorts(*transport, *gpus, known));
  };
  const absl::Duration pause = HasRdma(ports_) ? kIdleRediscoveryInterval : kRediscoveryInterval;
  rediscoveries_[transport->name()] = After(pause, [this, discover, on_answer] {
    Offload(Work::kBlocking, discover, Then<Answer>(on_answer));
  });
}

void Fabric::OnVerdictsChanged() {
  if (Starting()) return;
  hardware_.OnPortsChanged(ports_);
  for (Task& task : std::exchange(deferred_, {})) std::move(task)();
}

void Fabric::OnPortChanged(LocalPort changed) {
  const std::string name = changed.info.name;
  LocalPort& port = *Find(name);
  if (port.verdict != changed.verdict) LogVerdict(changed);
  const bool replaced = port.port != changed.port;
  changed.opening = port.opening + (replaced && port.port != nullptr ? 1 : 0);
  port = std::move(changed);
  AssignRoles();
  if (replaced) {
    for (const auto& [node, link] : links_) link.address.Send(&Link::OnPortsChanged, ports_, name);
    std::erase_if(incoming_, [&](const auto& entry) { return entry.first.our_port == name; });
  }
  untested_.erase(name);
  OnVerdictsChanged();
}

void Fabric::AssignRoles() {
  std::vector<const PortInfo*> open;
  for (const LocalPort& local : ports_) {
    if (local.port != nullptr) open.push_back(&local.info);
  }
  const std::vector<gpu::PortRole> roles = deps_.gpus->proximity().SetPorts(open);
  for (size_t next = 0; LocalPort & local : ports_) {
    local.role = local.port != nullptr ? roles[next++] : gpu::PortRole();
  }
}

void Fabric::OnPortProved(const std::string& name) {
  LocalPort& port = *Find(name);
  if (port.port == nullptr || port.verdict.ok()) return;
  if (Finding::Of(port.verdict).problem != Problem::kUnproved) return;
  port.verdict = absl::OkStatus();
  port.tried.emplace_back("a transfer with a peer");
  LogVerdict(port);
}

void Fabric::ClosePort(std::shared_ptr<Port> port) {
  const Work kind = WorkOf(port->info());
  runtime().Offload(kind, [port = std::move(port)]() mutable { port.reset(); });
}

void Fabric::OnMembersChanged(const catalog::MembersRef& members) {
  // A reader may connect just before this node hears that it joined, so only a departure counts.
  const auto left = [&](const wire::Process& process) {
    return members_->Find(process) != nullptr && members->Find(process) == nullptr;
  };
  std::erase_if(incoming_, [&](const auto& entry) { return left(entry.second.reader); });
  const auto moved = [&](const wire::Process& process) {
    const wire::Member* before = members_->Find(process);
    const wire::Member* now = members->Find(process);
    return before != nullptr && now != nullptr && before->address() != now->address();
  };
  std::erase_if(links_, [&](const auto& entry) {
    const OpenLink& link = entry.second;
    const bool stale = left(link.peer) || moved(link.peer) || moved(deps_.self);
    if (stale) supervisor_.Stop(link.address.mailbox()->name());
    return stale;
  });
  members_ = members;
}

// ---- Reading

absl::StatusOr<Fabric::OpenLink*> Fabric::LinkTo(const wire::Process& holder) {
  const wire::Member* member = members_->Find(holder);
  if (member == nullptr) return NotFound("it has died, restarted or left the cluster");
  if (const auto link = links_.find(holder.node()); link != links_.end()) return &link->second;
  const ActorRef<Link> address(runtime(), "link/" + holder.node());
  const auto id = static_cast<LinkId>(runtime().Random());
  supervisor_.Start(address.mailbox(), OnFailure::kKeepRestarting,
                    [this, address, id, peer = rpc::Peer::Of(*member)] {
                      return std::make_unique<Link>(deps_, address, id, peer, ports_);
                    });
  return &links_.emplace(holder.node(), OpenLink{holder, address, id}).first->second;
}

void Fabric::FindRoute(const wire::Process& holder, const std::string& gpu, Reply<Route> reply) {
  if (Deferred(&Fabric::FindRoute, holder, gpu, reply)) return;
  const absl::StatusOr<OpenLink*> link = LinkTo(holder);
  if (!link.ok()) return reply(link.status());
  CloseLinkIfIdleAt(holder.node(), Now() + kLinkLifetime);
  (*link)->address.Send(&Link::FindRoute, gpu, std::move(reply));
}

void Fabric::CloseLinkIfIdleAt(const std::string& node, absl::Time time) {
  OpenLink& link = links_.at(node);
  link.idle_at = std::max(link.idle_at, time);
  link.idle = At(link.idle_at, [this, node] {
    auto on_answer = [this, node](const absl::StatusOr<bool>& is_busy) {
      const auto asked = links_.find(node);
      if (asked == links_.end() || asked->second.idle_at > Now()) return;
      is_busy.value_or(false) ? CloseLinkIfIdleAt(node, Now() + kTrialLifetime) : CloseLink(node);
    };
    links_.at(node).address.Send(&Link::IsBusy, Then<bool>(std::move(on_answer)));
  });
}

void Fabric::CloseLink(const std::string& node) {
  const OpenLink link = std::move(links_.extract(node).mapped());
  supervisor_.Stop(link.address.mailbox()->name());
  const wire::Member* member = members_->Find(link.peer);
  if (member == nullptr) return;
  wire::Request request;
  request.mutable_disconnect()->set_link(static_cast<uint64_t>(link.id));
  deps_.peers.Call(rpc::Peer::Of(*member), std::move(request),
                   Then<wire::Response>([](const auto&) {}));
}

void Fabric::OnRailFailed(const wire::Process& holder, const RailRef& rail,
                          const absl::Status& cause) {
  if (const auto link = links_.find(holder.node()); link != links_.end()) {
    link->second.address.Send(&Link::OnRailFailed, rail, cause);
  }
}

void Fabric::OnRailsUsed(const wire::Process& holder, std::vector<RailUse> uses) {
  if (const auto link = links_.find(holder.node()); link != links_.end()) {
    link->second.address.Send(&Link::OnRailsUsed, std::move(uses));
  }
}

// ---- Being read from

void Fabric::Hello(const wire::Process& from, const wire::Hello& request,
                   Reply<wire::Response> reply) {
  if (Deferred(&Fabric::Hello, from, request, reply)) return;
  wire::Response response;
  *response.mutable_ports() = ToWire(ports_);
  response.mutable_ports()->set_node(deps_.self.node());
  response.mutable_ports()->set_incarnation(deps_.self.incarnation());
  reply(std::move(response));
}

void Fabric::Connect(const wire::Process& from, const wire::Connect& request,
                     Reply<wire::Response> reply) {
  const absl::StatusOr<const LocalPort*> found = FindOnOffer(request.holder_port());
  if (!found.ok()) return reply(Refusal(found.status()));
  if (incoming_.size() >= kMaxIncoming)
    return reply(ResourceExhausted("it has too many connections"));
  const auto welcome = [port = (*found)->port, usual = (*found)->pattern,
                        signature = deps_.self.incarnation(),
                        request]() -> absl::StatusOr<Welcome> {
    RDMAD_ASSIGN_OR_RETURN(const Slice pattern, request.measure()
                                                    ? NewProbePattern(kSpeedProbeBytes, signature)
                                                    : usual);
    return Welcome::Make(*port, pattern, signature, request.reader_address());
  };
  const IncomingKey key = {from.node(), request.reader_port(), request.holder_port(),
                           request.temporary()};
  auto on_made = [this, from, key, link = request.link(), opening = (*found)->opening,
                  reply = std::move(reply)](absl::StatusOr<Welcome> made) mutable {
    if (!made.ok()) return reply(Refusal(made.status()));
    made->answer.set_opening(opening);
    incoming_[key] = {from, link, std::move(made->connection), std::move(made->pattern),
                      After(kTrialLifetime, [this, key] { EndTrial(key); })};
    wire::Response response;
    *response.mutable_connected() = std::move(made->answer);
    reply(std::move(response));
  };
  Offload(WorkOf((*found)->info), welcome, Then<Welcome>(std::move(on_made)));
}

void Fabric::Disconnect(const wire::Process& from, const wire::Disconnect& request,
                        Reply<wire::Response> reply) {
  auto entry = incoming_.lower_bound({from.node()});
  while (entry != incoming_.end() && entry->first.reader_node == from.node()) {
    entry = entry->second.link == request.link() ? incoming_.erase(entry) : std::next(entry);
  }
  reply(wire::Response());
}

void Fabric::EndTrial(const IncomingKey& key) {
  incoming_.at(key).pattern.reset();
  if (key.temporary != 0) incoming_.erase(key);
}

void Fabric::FindPorts(const std::vector<wire::Read::End>& ends, Reply<FoundPorts> reply) {
  FoundPorts ports;
  for (const wire::Read::End& end : ends) ports.push_back(FindPort(end));
  reply(std::move(ports));
}

// Refuses a rail to a port that has since been reopened. The reader's NIC would take many seconds
// to notice that the connection's other end has gone.
absl::StatusOr<std::shared_ptr<Port>> Fabric::FindPort(const wire::Read::End& end) {
  RDMAD_ASSIGN_OR_RETURN(const LocalPort* found, FindOnOffer(end.port()));
  if (found->opening != end.opening()) {
    return Diagnose(Problem::kDeviceEvent,
                    Unavailable("%s has been opened again since the rail was made", end.port()));
  }
  OnPortProved(end.port());  // A reader asks for weights only over a rail that passed.
  return found->port;
}

LocalPort* Fabric::Find(const std::string& name) {
  const auto found =
      std::ranges::find_if(ports_, [&](const LocalPort& port) { return port.info.name == name; });
  return found == ports_.end() ? nullptr : &*found;
}

absl::StatusOr<const LocalPort*> Fabric::FindOnOffer(const std::string& name) {
  const LocalPort* found = Find(name);
  if (found == nullptr) return Unavailable("there is no port %s", Quote(name));
  if (found->port == nullptr) return WithContext(found->verdict, name);
  return found;
}

// ---- Reports

void Fabric::ListDevices(Reply<v1::ListDevicesResponse> reply) {
  if (Deferred(&Fabric::ListDevices, reply)) return;
  reply(DescribeDevices(ports_));
}

void Fabric::ListPeers(Reply<v1::ListPeersResponse> reply) {
  if (Deferred(&Fabric::ListPeers, reply)) return;
  if (peer_queries_.size() > kMaxPeerQueries) {
    return reply(ResourceExhausted("many lists of peers are being made; try again"));
  }
  using Row = v1::ListPeersResponse::Peer;
  std::map<std::string, wire::Member> peers = members_->by_name;
  peers.erase(deps_.self.node());
  std::vector<Reply<Row>> rows =
      Gather(peers.size(), std::move(reply).From<std::vector<Row>>([](const std::vector<Row>& all) {
        v1::ListPeersResponse response;
        response.mutable_peers()->Add(all.begin(), all.end());
        return response;
      }));
  for (size_t i = 0; const auto& [name, member] : peers) {
    Row row;
    row.set_address(member.address());
    peer_queries_.push_back(
        {member, Reply<v1::Route>([row, node = name, done = std::move(rows[i++])](
                                      const absl::StatusOr<v1::Route>& route) mutable {
           *row.mutable_route() = route.ok() ? *route : DescribeUnreachable(node, route.status());
           done(std::move(row));
         })});
  }
  DescribeNextPeers();
}

void Fabric::DescribeNextPeers() {
  for (; !peer_queries_.empty() && peers_being_described_ < kPeersDescribedAtOnce;
       peer_queries_.pop_front()) {
    auto& [member, reply] = peer_queries_.front();
    ++peers_being_described_;
    DescribePeer(member, Then<v1::Route>([this, node = member.process().node(),
                                          reply = std::move(reply)](auto route) mutable {
                   reply(std::move(route));
                   OnPeerDescribed(node);
                 }));
  }
}

void Fabric::OnPeerDescribed(const std::string& node) {
  --peers_being_described_;
  std::erase(described_, node);
  described_.push_back(node);
  if (described_.size() > kPeersDescribedAtOnce) {
    if (links_.contains(described_.front())) CloseLinkIfIdleAt(described_.front(), Now());
    described_.pop_front();
  }
  DescribeNextPeers();
}

// Pings first, because the catalog lists a dead node for a while, and a link keeps its rails until
// a read fails.
void Fabric::DescribePeer(const wire::Member& member, Reply<v1::Route> reply) {
  auto on_pinged = [this, peer = member.process(), reply = std::move(reply)](
                       const absl::StatusOr<wire::Response>& answer) mutable {
    if (!answer.ok()) return reply(answer.status());
    const absl::StatusOr<OpenLink*> link = LinkTo(peer);
    if (!link.ok()) return reply(link.status());
    (*link)->address.Send(&Link::Describe, std::move(reply));
  };
  deps_.peers.Ping(rpc::Peer::Of(member), Then<wire::Response>(std::move(on_pinged)));
}

void Fabric::TestPeer(const std::string& peer, absl::Duration measure_for,
                      Reply<v1::TestPeerResponse> reply) {
  if (Deferred(&Fabric::TestPeer, peer, measure_for, reply)) return;
  if (peer == deps_.self.node()) {
    return reply(InvalidArgument(
        "%s is this node's own name; give another node's, or its HOST:PORT", Quote(peer)));
  }
  const auto member = members_->by_name.find(peer);
  const rpc::Peer whom = member == members_->by_name.end() ? rpc::Peer{.address = peer}
                                                           : rpc::Peer::Of(member->second);
  if (!HostPort::Parse(whom.address).ok()) {
    return reply(NotFound("there is no peer %s; give a name from `rdmactl peers`, or HOST:PORT",
                          Quote(peer)));
  }
  if (peer_tests_.size() >= kMaxPeerTests) {
    return reply(ResourceExhausted("%d tests of peers are under way; try again", kMaxPeerTests));
  }
  const uint64_t id = ++peer_tests_started_;
  auto on_done = [this, id, reply = std::move(reply)](auto result) mutable {
    peer_tests_.erase(id);
    reply(std::move(result));
  };
  peer_tests_[id] = std::make_unique<PeerTest>(deps_, whom, ports_, measure_for,
                                               Then<v1::TestPeerResponse>(std::move(on_done)));
}

void Fabric::TestGpus(Reply<v1::TestGpusResponse> reply) {
  if (Deferred(&Fabric::TestGpus, reply)) return;
  std::vector<std::shared_ptr<Port>> nics;
  for (const LocalPort& local : ports_) {
    if (local.port != nullptr && local.info.rdma) nics.push_back(local.port);
  }
  ExamineGpus(deps_, std::move(nics), std::move(reply));
}

void Fabric::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_waiting_for(Starting() ? "testing this node's ports" : hardware_.ExplainLack());
  for (const LocalPort& local : ports_) {
    if (IsStandIn(local)) continue;
    metrics::StatusReport::Port& port = *report.add_ports();
    port.set_name(Printable(local.info.name));
    port.set_transport(local.transport);
    port.set_usable(local.verdict.ok());
  }
  metrics::ReportChildren(supervisor_, report);
  reply(std::move(report));
}

}  // namespace rdmad::fabric
