#include <sys/utsname.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/rdmactl/ask.h"
#include "client/rdmactl/gpu_output.h"
#include "client/rdmactl/network_output.h"
#include "client/rdmactl/private_daemon.h"
#include "client/rdmactl/protection_output.h"
#include "client/rdmactl/terminal.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

// Testing a thousand pairs of ports that never answer takes about half a minute.
constexpr absl::Duration kPeerTestPatience = absl::Minutes(2);

// Rails are measured in turn, so the call's timeout allows for measuring this many.
constexpr int kMostRailsMeasured = 64;

// The daemon that `doctor` and `bench` ask: the node's if it answers, and otherwise a private one.
class Examiner {
 public:
  static absl::StatusOr<Examiner> Find(const Arguments& arguments) {
    Examiner examiner;
    const auto running = session::Connection::Open(session::ChooseSocket(arguments.connect.socket));
    if (absl::IsResourceExhausted(running.status()))
      return running.status();  // The daemon is running, but refuses more clients.
    if (running.ok()) {
      if (!arguments.config.empty()) Complain("note: a daemon runs, so --config is not read");
      examiner.connection_ = *running;
    } else {
      RDMAD_ASSIGN_OR_RETURN(examiner.own_, PrivateDaemon::Start(arguments.config));
      examiner.connection_ = examiner.own_->connection();
      examiner.absence_ = running.status();
    }
    return examiner;
  }

  template <typename Response>
  absl::StatusOr<Response> Ask(const google::protobuf::Message& request,
                               absl::Duration patience = kAdminPatience) const {
    return connection_->Call<Response>(request, patience);
  }

  absl::StatusOr<v1::TestPeerResponse> TestPeer(const std::string& peer,
                                                absl::Duration measure) const {
    if (!IsUtf8(peer)) return InvalidArgument("--peer %s is not UTF-8", Quote(peer));
    v1::TestPeerRequest request;
    request.set_peer(peer);
    request.set_measure_seconds(absl::ToDoubleSeconds(measure));
    auto response =
        Ask<v1::TestPeerResponse>(request, kPeerTestPatience + (kMostRailsMeasured * measure));
    if (absence_.ok() || !absl::IsNotFound(response.status())) return response;
    return NotFound("no daemon runs here that could know node %s; give --peer its HOST:PORT",
                    Quote(peer));
  }

  // Why the node's daemon could not be asked. OK if it could.
  const absl::Status& absence() const { return absence_; }

 private:
  std::unique_ptr<PrivateDaemon> own_;
  std::shared_ptr<session::Connection> connection_;
  absl::Status absence_;
};

bool IsProvedRdma(const v1::Route& route, const v1::ListDevicesResponse& devices) {
  return std::ranges::any_of(devices.devices(), [&](const Device& device) {
    return device.rdma() && device.usable() && device.transport() == route.transport();
  });
}

std::string FormatRoute(const std::string& title, const v1::Route& route) {
  return absl::StrCat("\n", title, ": ",
                      route.transport().empty() ? "none" : Printable(route.transport()), "\n  ",
                      Printable(route.reason()), "\n");
}

std::string DescribeKernel() {
  utsname system = {};
  uname(&system);
  return absl::StrCat(system.sysname, " ", system.release, " ", system.machine);
}

std::string FormatOrigin(const v1::GetStatusResponse& status, const absl::Status& absence) {
  std::string text = absl::StrCat("Node ", Quote(status.node()), ", rdmad ", status.release(), ", ",
                                  Printable(DescribeKernel()), "\n");
  if (!absence.ok()) {
    absl::StrAppend(
        &text, "The node's daemon was not asked: ", Printable(absence.message()),
        "\nOne was started for this test, with this user's limits and RDMAD_* settings.\n");
  } else if (status.address().empty()) {
    absl::StrAppend(&text, "The daemon has no --listen, so it has no peers and no TCP port.\n");
  }
  return text + "\n";
}

std::string FormatRails(const v1::Route& route) {
  return route.rails_size() > 1 ? absl::StrCat(route.transport(), " x", route.rails_size())
                                : route.transport();
}

}  // namespace

absl::StatusOr<Output> ListDevices(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(const auto response,
                         Ask<v1::ListDevicesResponse>(arguments, v1::ListDevicesRequest()));
  return Output{{{"devices", AsJson(response.devices())}}, FormatDevices(response)};
}

absl::StatusOr<Output> ListPeers(const Arguments& arguments) {
  // The daemon tries a few peers at a time, and each that is silent takes seconds.
  constexpr absl::Duration kPatience = absl::Minutes(10);
  RDMAD_ASSIGN_OR_RETURN(const auto response,
                         Ask<v1::ListPeersResponse>(arguments, v1::ListPeersRequest(), kPatience));
  Json peers = Json::array();
  std::vector<std::vector<std::string>> rows = {{"NODE", "ADDRESS", "TRANSPORT", "WHY"}};
  for (const v1::ListPeersResponse::Peer& peer : response.peers()) {
    const v1::Route& route = peer.route();
    peers.emplace_back(Json{{"node", route.node()}, {"address", peer.address()}})
        .update(AsJson(route));
    rows.push_back({route.node(), peer.address(), OrDash(FormatRails(route)), route.reason()});
  }
  return Output{{{"peers", peers}}, peers.empty() ? "No peers.\n" : FormatTable(rows)};
}

absl::StatusOr<Output> Doctor(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(const Examiner examiner, Examiner::Find(arguments));
  // Test the peer first, because that can prove a port that failed its self-test.
  std::optional<v1::TestPeerResponse> peer;
  if (!arguments.peer.empty()) {
    RDMAD_ASSIGN_OR_RETURN(peer, examiner.TestPeer(arguments.peer, absl::ZeroDuration()));
  }
  RDMAD_ASSIGN_OR_RETURN(const auto devices,
                         examiner.Ask<v1::ListDevicesResponse>(v1::ListDevicesRequest()));
  RDMAD_ASSIGN_OR_RETURN(const auto status,
                         examiner.Ask<v1::GetStatusResponse>(v1::GetStatusRequest()));
  RDMAD_ASSIGN_OR_RETURN(const auto gpus, examiner.Ask<v1::TestGpusResponse>(v1::TestGpusRequest(),
                                                                             kPeerTestPatience));
  const v1::Route& route = peer ? peer->route() : devices.route();

  Output output;
  if (peer && route.transport().empty()) {
    output.failure = "no transport reaches node " + Quote(route.node());
  } else if (arguments.require_rdma && !IsProvedRdma(route, devices)) {
    output.failure = "RDMA is required, and the route is not a proved RDMA one; see the findings";
  }
  output.json = {{"ok", !output.failure},
                 {"node", status.node()},
                 {"release", status.release()},
                 {"kernel", DescribeKernel()},
                 {"address_finding", nullptr},
                 {"daemon_running", examiner.absence().ok()},
                 {"devices", AsJson(devices.devices())},
                 {"cuda", AsJson(gpus)},
                 {"route", AsJson(route)}};
  output.text =
      FormatOrigin(status, examiner.absence()) + FormatDevices(devices) + FormatSettings(devices);
  FindingList findings;
  for (const Device& device : devices.devices()) findings.Add(device.name(), device.findings());
  output.text += FormatGpus(gpus, findings);
  if (peer) {
    output.json["peer"] = {
        {"node", route.node()}, {"address", peer->address()}, {"pairs", AsJson(peer->pairs())}};
    for (const v1::Rail& pair : peer->pairs()) findings.Add("", pair.findings());
    output.text += FormatMatrix(*peer);
  }
  for (const v1::Finding& finding : route.findings()) {
    if (!findings.Has(finding.code())) findings.Add("", finding);
  }
  if (status.has_address_finding()) {
    output.json["address_finding"] = AsJson(status.address_finding());
    findings.Add("", status.address_finding());
  }
  const Output protection = DescribeProtection(status, route);
  output.json["protection"] = protection.json;
  absl::StrAppend(&output.text, findings.Format(), protection.text,
                  FormatRoute(peer ? "Route from node " + Quote(route.node()) : "Route", route));
  return output;
}

absl::StatusOr<Output> Bench(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(const Examiner examiner, Examiner::Find(arguments));
  RDMAD_ASSIGN_OR_RETURN(const auto response, examiner.TestPeer(arguments.peer, arguments.measure));
  const v1::Route& route = response.route();
  if (route.transport().empty()) {
    return Unavailable("cannot measure node %s: %s", Quote(route.node()), route.reason());
  }
  std::vector<std::vector<std::string>> rows = {
      {"TRANSPORT", "PORT", "PEER'S PORT", "SPEED", "DETAIL"}};
  for (const v1::Rail& rail : response.pairs()) {
    const auto bytes = static_cast<uint64_t>(rail.bytes_per_second());
    rows.push_back(
        {rail.transport(), rail.port(), rail.peer_port(),
         rail.usable() ? FormatRate(bytes, absl::Seconds(1)) : "failed",
         rail.usable() || rail.findings().empty() ? rail.detail() : rail.findings(0).message()});
  }
  return Output{{{"node", route.node()},
                 {"address", response.address()},
                 {"rails", AsJson(response.pairs())},
                 {"route", AsJson(route)}},
                FormatTable(rows) + FormatRoute("Route from node " + Quote(route.node()), route)};
}

}  // namespace rdmad::ctl
