#include "daemon/daemon.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/units.h"
#include "common/version.h"
#include "daemon/config/host_facts.h"
#include "daemon/config/transports.h"
#include "daemon/disk/folder.h"
#include "daemon/edge/grpc_network.h"
#include "daemon/edge/session_server.h"

namespace rdmad {
namespace {

// The daemon shares its node with a trainer, and more threads than this only fight for memory.
constexpr int kMaxThreadsOfAKind = 16;

int ThreadsOfAKind() { return std::min(UsableCores(), kMaxThreadsOfAKind); }

absl::StatusOr<std::string> AdvertisedAddress(const Options& options, uint16_t bound_port) {
  HostPort address = options.advertise.value_or(HostPort{options.listen.value().host});
  if (address.port == 0) address.port = bound_port;
  if (!options.advertise) {
    RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> resolved, Resolve(address));
    const SocketAddress& bound = resolved.front();
    if (bound.IsWildcard()) {
      address.host = GuessOwnAddress(options.join, bound.storage.ss_family == AF_INET);
    } else if (bound.IsLoopback() && address.host == HostName()) {
      LogWarning(
          "%s resolves to loopback here, so no other machine can reach this node; listen on "
          "0.0.0.0 instead",
          Quote(address.host));
    }
  }
  return address.ToString();
}

}  // namespace

Daemon::Daemon() : runtime_(ThreadsOfAKind()) {}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(
    const Options& options, std::function<void(const absl::Status&)> on_fatal) {
  RDMAD_ASSIGN_OR_RETURN(const Transports transports, MakeTransports(options, ThreadsOfAKind()));
  std::unique_ptr<Daemon> daemon(new Daemon());
  NodeConfig config = {.name = options.node_name,
                       .cluster = options.cluster,
                       .join = options.join ? options.join->ToString() : "",
                       .host_memory_bytes = options.host_memory_bytes,
                       .gpu_memory_bytes = options.gpu_memory_bytes,
                       .keep = options.keep,
                       .persist = options.persist,
                       .clock_offset = absl::Now() - daemon->runtime_.Now()};
  if (!options.store.empty())
    config.store = disk::Path(options.store) / disk::Escape(options.cluster);

  RDMAD_ASSIGN_OR_RETURN(daemon->claim_, SocketClaim::Make(options.socket));
  if (options.listen) {
    RDMAD_ASSIGN_OR_RETURN(daemon->peer_server_, GrpcServer::ForPeers(*options.listen));
    RDMAD_ASSIGN_OR_RETURN(config.address,
                           AdvertisedAddress(options, daemon->peer_server_->port()));
  }
  RDMAD_ASSIGN_OR_RETURN(daemon->client_server_, GrpcServer::ForClients(options.socket));
  LogInfo("rdmad %s: node %s, socket %s, %s, memory budget %s", ReleaseVersion(),
          Quote(config.name), Quote(options.socket),
          options.listen ? "address " + config.address : "no peers",
          FormatBytes(config.host_memory_bytes));

  daemon->network_ = NewGrpcNetwork();
  daemon->runtime_.RunAndWait([&] {
    daemon->context_ = std::make_unique<NodeContext>(daemon->runtime_, *daemon->network_, config);
    daemon->node_ = std::make_unique<Node>(*daemon->context_, transports, std::move(on_fatal));
  });
  const NodeContext& context = *daemon->context_;
  if (options.listen) daemon->peer_server_->Start(context);
  daemon->client_server_->Start(context);
  RDMAD_ASSIGN_OR_RETURN(daemon->session_server_,
                         StartSessionServer(daemon->claim_->descriptor_listener(), context));
  return daemon;
}

// First nothing more can reach the actors, then they go, then what they used. Sessions close only
// after that: until then a client may take its loans to be valid.
Daemon::~Daemon() {
  if (session_server_ != nullptr) session_server_->Stop();
  client_server_.reset();
  peer_server_.reset();
  runtime_.RunAndWait([this] { node_.reset(); });
  network_.reset();
  runtime_.Stop();
}

}  // namespace rdmad
