#include "daemon/fabric/reports.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/fabric/messages.h"
#include "daemon/fabric/route_sentence.h"
#include "transports/disk/disk_transport.h"

namespace rdmad::fabric {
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

Finding ForStorage(const std::string& what) {
  return {Problem::kStoragePort, what + " is beside no GPU, and other ports are"};
}

// Why one of our ports is in no rail. Nothing if there is just no partner left for it.
std::optional<Finding> ExplainIdlePort(const std::string& node, const Pairing& pairing,
                                       const WirePort& port, const std::vector<PortPair>& all_pairs,
                                       double best_gbps) {
  if (port.has_obstacle()) return OurObstacle(port);
  if (IsFarSlower(port.rated_gbps(), best_gbps)) {
    return TooSlow(port.name(), port.rated_gbps(), best_gbps);
  }
  if (port.is_for_storage() && best_gbps > 0) return ForStorage(port.name());
  std::optional<Finding> impossible;
  bool has_partner = false;
  for (const PortPair& pair : all_pairs) {
    if (pair.ours.name() != port.name()) continue;
    if (const Finding* failure = pairing.LastFailure(pair.names())) return *failure;
    has_partner = has_partner || pair.is_possible();
    // A partner that is on offer but has another link layer explains more than one that is down.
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
std::vector<std::pair<std::string, Finding>> ExplainIdlePorts(
    const std::string& node, const Pairing& pairing, const std::string& transport,
    const std::vector<const PortPair*>& rails) {
  double best_gbps = 0;
  std::set<std::string> busy;
  for (const PortPair* rail : rails) {
    best_gbps = std::max(best_gbps, rail->rated_gbps());
    busy.insert(rail->ours.name());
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

// Names the node that has `problem` on one of the transport's ports. Empty if neither has.
std::string FindCulprit(const std::string& node, const Pairing& pairing,
                        const std::string& transport, Problem problem) {
  const auto has_it = [&](const WirePort& port) {
    return port.transport() == transport && port.obstacle().code() == TextOf(problem).code;
  };
  if (std::ranges::any_of(pairing.ours().ports(), has_it)) return "this node";
  const bool theirs = problem == Problem::kPeerLacksTransport ||
                      std::ranges::any_of(pairing.theirs().ports(), has_it);
  return theirs ? "node " + Quote(node) : "";
}

struct Choice {
  RouteSummary summary;
  std::vector<Finding> findings;
  std::vector<std::string> causes;  // In full, one for each transport that was passed over.
  std::vector<std::string> codes;   // The code of each cause that has a finding.

  std::string cause() const { return Printable(absl::StrJoin(causes, " ")); }
};

// Explains why `transport` is not used: adds a finding for each kind of obstacle, and takes the
// most informative as the cause.
void ExplainStepDown(const std::string& node, const Pairing& pairing, const std::string& transport,
                     Choice& choice) {
  auto idle = ExplainIdlePorts(node, pairing, transport, {});
  if (idle.empty()) {
    choice.causes.push_back(absl::StrCat("Not ", transport, ": it is still being tried."));
    choice.summary.step_downs.push_back({transport, Problem::kUnproved});
    return;
  }
  // What stopped a port that is on offer comes before a port that is down or excluded.
  std::ranges::stable_partition(idle, [&](const auto& entry) {
    return std::ranges::any_of(pairing.ours().ports(), [&](const WirePort& port) {
      return port.name() == entry.first && !port.has_obstacle();
    });
  });
  std::set<Problem> told;
  for (const auto& [port, finding] : idle) {
    if (told.insert(finding.problem).second) choice.findings.push_back(finding);
  }
  const Finding& cause = idle.front().second;
  choice.codes.emplace_back(TextOf(cause.problem).code);
  choice.causes.push_back(absl::StrCat("Not ", transport, ": ", cause.ToString()));
  choice.summary.step_downs.push_back(
      {transport, cause.problem, FindCulprit(node, pairing, transport, cause.problem)});
}

// Everything but the rails themselves.
Choice ExplainChoice(const std::string& node, const Pairing& pairing) {
  const std::vector<const PortPair*> rails = pairing.BestRails();
  Choice choice = {.summary = {.peer_node = node}};
  if (rails.size() > 1) choice.summary.details.push_back(absl::StrCat(rails.size(), " rails"));
  for (const std::string& transport : pairing.Ladder()) {
    if (rails.empty() || transport != rails.front()->ours.transport()) {
      ExplainStepDown(node, pairing, transport, choice);
      continue;
    }
    choice.summary.transport = transport;
    for (const auto& [port, finding] : ExplainIdlePorts(node, pairing, transport, rails)) {
      choice.findings.push_back(finding);
      choice.summary.left_out.push_back(
          absl::StrCat(port, " [", TextOf(finding.problem).code, "]"));
    }
    break;
  }
  return choice;
}

void WriteChoice(const Choice& choice, v1::Route& route) {
  route.set_transport(choice.summary.transport);
  route.set_reason(RouteSentence(choice.summary));
  if (!route.transport().empty()) route.set_fallback_cause(choice.cause());
  for (const Finding& finding : choice.findings) *route.add_findings() = ToApi(finding);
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
  } else if (port.role.is_for_storage) {
    *device.add_findings() = ToApi(ForStorage("it"));
  }
  if (const auto shortage = port.port != nullptr ? port.port->FindShortage() : std::nullopt) {
    *device.add_findings() = ToApi(*shortage);
  }
  for (const Finding& finding : port.info.findings) *device.add_findings() = ToApi(finding);
  return device;
}

}  // namespace

v1::ListDevicesResponse DescribeDevices(const LocalPorts& ports) {
  // Pair this node with an imaginary twin, in which each port reaches its counterpart.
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
  WriteChoice(ExplainChoice("", pairing), route);
  double best_gbps = 0;
  for (const PortPair* rail : pairing.BestRails()) {
    *route.add_rails() = DescribePair(*rail, nullptr);
    best_gbps = std::max(best_gbps, rail->rated_gbps());
  }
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
  Choice choice = ExplainChoice(peer_node, pairing);
  std::set<std::string> details;
  std::set<Problem> told;
  for (const PortPair* pair : pairing.BestRails()) {
    const RailUse& use = rails.at(pair->names());
    *route.add_rails() = DescribePair(*pair, &use);
    details.insert(use.rail->info.detail);
    for (const Finding& finding : use.rail->info.findings) {
      if (!told.insert(finding.problem).second) continue;
      choice.findings.push_back(
          {finding.problem, absl::StrCat(pair->Describe(), ": ", finding.message)});
      if (TextOf(finding.problem).severity != Severity::kNote) {
        choice.summary.warnings.push_back(finding.problem);
      }
    }
  }
  // Where rails differ, each has its own detail.
  if (details.size() == 1 && !details.contains("") && choice.summary.transport != kDiskTransport)
    choice.summary.details.push_back(*details.begin());
  WriteChoice(choice, route);
  return route;
}

v1::Route DescribeUnreachable(const std::string& peer_node, const absl::Status& cause) {
  v1::Route route;
  route.set_node(peer_node);
  route.set_reason(Printable(absl::StrCat("Cannot reach it: ", cause.message(), ".")));
  *route.add_findings() = ToApi({Problem::kPeerUnreachable, std::string(cause.message())});
  return route;
}

absl::Status ExplainNoRoute(const std::string& peer_node, const Pairing& pairing) {
  return Unavailable("no transport reaches it. %s", ExplainChoice(peer_node, pairing).cause());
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

std::vector<std::string> ListFallbackCodes(const std::string& node, const Pairing& pairing) {
  return ExplainChoice(node, pairing).codes;
}

}  // namespace rdmad::fabric
