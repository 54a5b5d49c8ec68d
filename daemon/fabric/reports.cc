#include "daemon/fabric/reports.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/text.h"
#include "daemon/fabric/messages.h"

namespace rdmad {
namespace {

Finding ObstacleOf(const WirePort& port, const std::string& where) {
  Finding finding = FromWire(port.obstacle());
  const std::string which = port.name() == port.transport() ? "" : port.name() + ": ";
  finding.message = absl::StrCat("on ", where, ", ", which, finding.message);
  return finding;
}

Finding OurObstacle(const WirePort& port) { return ObstacleOf(port, "this node"); }

Finding TheirObstacle(const std::string& node, const WirePort& port) {
  return ObstacleOf(port, "node " + Quote(node));
}

Finding TooSlow(const std::string& what, double rated_gbps, double best_gbps) {
  return {Problem::kSlowPort,
          absl::StrFormat("%s is rated at %g Gb/s, and others at %g", what, rated_gbps, best_gbps)};
}

// Why one of our ports is in no rail. Nothing if there is just no partner left for it.
std::optional<Finding> ExplainIdlePort(const std::string& node, const Pairing& pairing,
                                       const WirePort& port, const std::vector<PortPair>& all_pairs,
                                       double best_gbps) {
  if (port.has_obstacle()) return OurObstacle(port);
  if (IsFarSlower(port.rated_gbps(), best_gbps)) {
    return TooSlow(port.name(), port.rated_gbps(), best_gbps);
  }
  std::optional<Finding> impossible;
  bool has_partner = false;
  for (const PortPair& pair : all_pairs) {
    if (pair.ours.name() != port.name()) continue;
    if (const Finding* failure = pairing.LastFailure(pair.names())) return *failure;
    has_partner = has_partner || pair.is_possible();
    // A port that is there and unlike says more than one that is not there.
    if (!pair.is_possible() && (!impossible || !pair.theirs.has_obstacle())) {
      impossible = ExplainImpossible(node, pair);
    }
  }
  if (has_partner) return std::nullopt;
  return impossible.value_or(Finding{
      Problem::kPeerLacksTransport,
      absl::StrCat("node ", Quote(node), " has no port for it, or leaves it out of --transports")});
}

// One finding for each of a transport's ports, on either node, that is left out of `rails`.
std::vector<std::pair<std::string, Finding>> ExplainIdlePorts(const std::string& node,
                                                              const Pairing& pairing,
                                                              const std::string& transport,
                                                              const std::vector<PortPair>& rails) {
  double best_gbps = 0;
  std::set<std::string> busy;
  for (const PortPair& rail : rails) {
    best_gbps = std::max(best_gbps, rail.rated_gbps());
    busy.insert(rail.ours.name());
  }
  std::vector<std::pair<std::string, Finding>> idle;
  if (std::ranges::all_of(pairing.ours().ports(), [&](const WirePort& port) {
        return port.transport() != transport || busy.contains(port.name());
      })) {
    return idle;
  }
  const std::vector<PortPair> all_pairs = pairing.RankPairs(transport);
  for (const WirePort& port : pairing.ours().ports()) {
    if (port.transport() != transport || busy.contains(port.name())) continue;
    if (auto finding = ExplainIdlePort(node, pairing, port, all_pairs, best_gbps)) {
      idle.emplace_back(port.name(), *std::move(finding));
    }
  }
  for (const WirePort& port : pairing.theirs().ports()) {
    if (rails.empty() || port.transport() != transport || !port.has_obstacle()) continue;
    idle.emplace_back("the peer's " + port.name(), TheirObstacle(node, port));
  }
  return idle;
}

// Adds a finding for each kind of obstacle, and returns a sentence about the most telling.
std::string ExplainStepDown(const std::string& node, const Pairing& pairing,
                            const std::string& transport, v1::Route& route) {
  auto idle = ExplainIdlePorts(node, pairing, transport, {});
  // What stopped a port that is on offer comes before a port that is down or excluded.
  std::ranges::stable_partition(idle, [&](const auto& entry) {
    return std::ranges::any_of(pairing.ours().ports(), [&](const WirePort& port) {
      return port.name() == entry.first && !port.has_obstacle();
    });
  });
  std::set<Problem> told;
  for (const auto& [port, finding] : idle) {
    if (told.insert(finding.problem).second) *route.add_findings() = ToApi(finding);
  }
  return absl::StrCat("Not ", transport, ": ",
                      idle.empty() ? "it is still being tried." : idle.front().second.ToString());
}

// Everything but the rails themselves. Returns what the reason should say of it.
std::string ExplainChoice(const std::string& node, const Pairing& pairing, v1::Route& route) {
  const std::vector<PortPair> rails = pairing.BestRails();
  std::vector<std::string> steps;
  std::vector<std::string> left_out;
  for (const std::string& transport : pairing.Ladder()) {
    if (rails.empty() || transport != rails.front().ours.transport()) {
      steps.push_back(ExplainStepDown(node, pairing, transport, route));
      continue;
    }
    route.set_transport(transport);
    for (const auto& [port, finding] : ExplainIdlePorts(node, pairing, transport, rails)) {
      *route.add_findings() = ToApi(finding);
      left_out.push_back(absl::StrCat(port, " [", TextOf(finding.problem).code, "]"));
    }
    break;
  }
  const std::string cause = Printable(absl::StrJoin(steps, " "));
  if (rails.empty()) return " " + cause;
  route.set_fallback_cause(cause);
  return absl::StrCat(left_out.empty() ? "" : " Left out: " + Printable(ListSome(left_out)) + ".",
                      cause.empty() ? "" : " This is not the first choice, and may be slower. ",
                      cause);
}

v1::ListDevicesResponse::Device DescribeDevice(const LocalPort& port, double best_gbps) {
  v1::ListDevicesResponse::Device device;
  device.set_name(port.info.name);
  device.set_transport(port.transport);
  device.set_usable(port.verdict.ok());
  device.set_rdma(port.info.rdma);
  device.set_detail(Printable(port.verdict.ok() ? port.info.detail : port.verdict.message()));
  device.mutable_tried()->Add(port.tried.begin(), port.tried.end());
  std::map<std::string, std::string> facts = port.info.facts;
  if (port.port != nullptr) facts.merge(port.port->Usage());
  for (const auto& [name, value] : facts) (*device.mutable_facts())[name] = Printable(value);

  if (!port.verdict.ok()) *device.add_findings() = ToApi(Finding::Of(port.verdict));
  if (port.port != nullptr && IsFarSlower(port.info.rated_gbps, best_gbps)) {
    *device.add_findings() = ToApi(TooSlow("it", port.info.rated_gbps, best_gbps));
  }
  for (const Finding& finding : port.info.findings) *device.add_findings() = ToApi(finding);
  return device;
}

}  // namespace

v1::ListDevicesResponse DescribeDevices(const LocalPorts& ports) {
  // A twin of this node, which each port reaches.
  const wire::Ports ours = ToWire(ports);
  wire::Ports twin;
  for (const WirePort& port : ours.ports()) {
    if (!port.has_obstacle()) *twin.add_ports() = port;
  }
  Pairing pairing;
  pairing.BeginSearch(ours, twin);
  for (const WirePort& port : twin.ports()) pairing.OnPassed({port, port});

  v1::ListDevicesResponse response;
  v1::Route& route = *response.mutable_route();
  const std::string remarks = ExplainChoice("", pairing, route);
  std::vector<std::string> names;
  double best_gbps = 0;
  for (const PortPair& rail : pairing.BestRails()) {
    *route.add_rails() = DescribePair(rail, nullptr);
    names.push_back(rail.ours.name());
    best_gbps = std::max(best_gbps, rail.rated_gbps());
  }
  route.set_reason(absl::StrCat(
      names.empty()
          ? "No port can reach another node."
          : absl::StrCat("A peer like this node will be tried on ", ListSome(names, 8), " first."),
      remarks));
  for (const LocalPort& port : ports) {
    *response.add_devices() =
        DescribeDevice(port, port.transport == route.transport() ? best_gbps : 0);
  }
  return response;
}

v1::Route DescribeRoute(const std::string& peer_node, const Pairing& pairing,
                        const std::map<PortNames, RailUse>& rails) {
  v1::Route route;
  route.set_node(peer_node);
  const std::string remarks = ExplainChoice(peer_node, pairing, route);
  std::vector<std::string> proofs;
  std::set<Problem> told;
  std::string warnings;
  for (const PortPair& pair : pairing.BestRails()) {
    const RailUse& use = rails.at(pair.names());
    *route.add_rails() = DescribePair(pair, &use);
    proofs.push_back(absl::StrCat(pair.ours.name(), " from ", pair.theirs.name(), " (",
                                  use.rail->info.detail, ")"));
    for (const Finding& finding : use.rail->info.findings) {
      if (!told.insert(finding.problem).second) continue;
      const Finding placed = {finding.problem,
                              absl::StrCat(pair.Describe(), ": ", finding.message)};
      *route.add_findings() = ToApi(placed);
      absl::StrAppend(&warnings, " On ", placed.ToString());
    }
  }
  const std::string lead =
      proofs.empty()
          ? "no transport reaches it."
          : absl::StrCat("A test transfer arrived intact on ",
                         proofs.size() == 1 ? "" : absl::StrCat(proofs.size(), " rails: "),
                         ListSome(proofs, 2), ".");
  route.set_reason(Printable(lead + warnings) + remarks);
  return route;
}

v1::Rail DescribePair(const PortPair& pair, const RailUse* use) {
  v1::Rail rail;
  rail.set_transport(pair.ours.transport());
  rail.set_port(pair.ours.name());
  rail.set_peer_port(Printable(pair.theirs.name()));
  if (use == nullptr) return rail;
  rail.set_usable(true);
  rail.set_detail(use->rail->info.detail);
  rail.set_bytes(use->bytes);
  rail.set_bytes_per_second(use->bytes_per_second);
  for (const Finding& finding : use->rail->info.findings) *rail.add_findings() = ToApi(finding);
  return rail;
}

Finding ExplainImpossible(const std::string& peer_node, const PortPair& pair) {
  if (pair.ours.has_obstacle()) return OurObstacle(pair.ours);
  if (pair.theirs.has_obstacle()) return TheirObstacle(peer_node, pair.theirs);
  return {Problem::kLinkLayerMismatch,
          absl::StrCat(pair.ours.name(), " is ", pair.ours.link_layer(), " but the peer's ",
                       pair.theirs.name(), " is ", pair.theirs.link_layer())};
}

}  // namespace rdmad
