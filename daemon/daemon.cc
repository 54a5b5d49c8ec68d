#include "daemon/daemon.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/units.h"
#include "common/version.h"
#include "daemon/archive/folder.h"
#include "daemon/catalog/etcd_store.h"
#include "daemon/config/encryption.h"
#include "daemon/config/host_facts.h"
#include "daemon/config/nccl_settings.h"
#include "daemon/config/requirements.h"
#include "daemon/config/transports.h"
#include "daemon/edge/ask_actor.h"
#include "daemon/edge/capacity.h"
#include "daemon/edge/control_port.h"
#include "daemon/edge/grpc_etcd.h"
#include "daemon/edge/grpc_network.h"
#include "daemon/edge/session_server.h"

namespace rdmad {
namespace {

// The daemon shares its node with a trainer, and more threads than this only compete for memory
// bandwidth.
constexpr int kMaxThreadsOfAKind = 16;

// Enough to check what eight NICs of 400 Gb/s bring to host memory. They start only when needed.
constexpr int kMaxWorkers = 48;

// Besides its budget, the daemon needs kOverheadBytes for pools and plans, and `limit /
// kBytesForEachOfOverhead` for page tables and registrations.
constexpr uint64_t kOverheadBytes = 512 * kMiB;
constexpr uint64_t kBytesForEachOfOverhead = 32;

int ThreadsOfAKind() { return std::min(UsableCores(), kMaxThreadsOfAKind); }

struct Advertisement {
  std::string address;
  rpc::AddressFinder finder;  // Null if the settings fix the address.
};

absl::StatusOr<Advertisement> Advertise(const config::Options& options, uint16_t bound_port) {
  HostPort address = options.advertise.value_or(HostPort{options.listen.value().host});
  if (address.port == 0) address.port = bound_port;
  if (!options.advertise) {
    RDMAD_ASSIGN_OR_RETURN(const std::vector<SocketAddress> resolved, Resolve(address));
    const SocketAddress& bound = resolved.front();
    if (bound.IsWildcard()) {
      std::vector<HostPort> catalog;
      if (options.etcd) catalog = options.etcd->members;
      if (options.join) catalog = {*options.join};
      return Advertisement{config::GuessOwnAddress(bound_port, catalog),
                           std::bind_front(config::FindOwnAddresses, bound_port, catalog)};
    }
    if (bound.IsLoopback() && address.host == config::HostName()) {
      LogWarning(
          "%s resolves to loopback here, so no other machine can reach this node; listen on "
          "0.0.0.0 instead",
          Quote(address.host));
    }
  }
  return Advertisement{address.ToString()};
}

// Caps the budget at `limit - min(limit / 2, 512 MiB + limit / 32)`. A larger budget would bring
// the OOM killer instead of an error.
uint64_t FitBudget(uint64_t wanted_bytes) {
  const uint64_t limit = config::MemoryLimitBytes();
  const uint64_t most =
      limit - std::min(limit / 2, kOverheadBytes + (limit / kBytesForEachOfOverhead));
  if (wanted_bytes <= most) return wanted_bytes;
  LogWarning(
      "--host-memory %s does not fit in the memory limit of %s, so the budget is %s; raise the "
      "limit for more",
      FormatBytes(wanted_bytes), FormatBytes(limit), FormatBytes(most));
  return most;
}

// Half of the memory that is left beside the budget. The other half is for pools, threads and
// caches.
uint64_t WorkspaceBytes(uint64_t budget_bytes) {
  // Segments are shared memory, so this limit excludes them.
  rlimit data = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_DATA, &data);
  return std::min<uint64_t>(config::MemoryLimitBytes() - budget_bytes, data.rlim_cur) / 2;
}

std::string CatalogName(const config::Options& options) {
  if (options.etcd) return options.etcd->ToString();
  return options.join ? options.join->ToString() : "";
}

api::Node::StoreFactory ChooseStore(const config::Options& options, rpc::EtcdClient* etcd) {
  if (!options.etcd) return catalog::NewBuiltInStore;
  return [etcd, url = *options.etcd](const catalog::Dependencies& deps) {
    return catalog::NewEtcdStore(deps, *etcd, url.members, url.RootOf(deps.cluster));
  };
}

// Null without --tls-dir.
absl::StatusOr<std::shared_ptr<edge::TlsFolder>> OpenPeerTls(const config::Options& options) {
  if (options.tls_dir.empty()) return nullptr;
  return edge::TlsFolder::Open(options.tls_dir, edge::TlsFolder::Use::kPeers);
}

tcp::Tls::Source CertificatesOf(const std::shared_ptr<edge::TlsFolder>& folder) {
  if (folder == nullptr) return nullptr;
  return [folder] { return folder->files(); };
}

class NoNetwork final : public rpc::Network {
 public:
  explicit NoNetwork(absl::string_view why) : error_(FailedPrecondition("%s", why)) {}

  void Call(const std::string& /*address*/, wire::Request /*request*/, absl::Duration /*timeout*/,
            Reply<wire::Response> reply) override {
    reply(error_);
  }

 private:
  const absl::Status error_;
};

}  // namespace

Daemon::Daemon() : runtime_(std::min(UsableCores(), kMaxWorkers)) {}

absl::Status Daemon::OpenNetworks(
    const config::Options& options,
    const absl::StatusOr<std::shared_ptr<edge::TlsFolder>>& peer_tls) {
  if (!peer_tls.ok()) {
    network_ = std::make_unique<NoNetwork>(peer_tls.status().message());
    return absl::OkStatus();
  }
  peer_tls_ = *peer_tls;
  if (peer_tls_ != nullptr) peer_tls_->StartFollowing();
  if (!options.etcd_tls_dir.empty()) {
    RDMAD_ASSIGN_OR_RETURN(
        etcd_tls_, edge::TlsFolder::Open(options.etcd_tls_dir, edge::TlsFolder::Use::kEtcd));
    etcd_tls_->StartFollowing();
  }
  network_ = edge::NewGrpcNetwork(peer_tls_.get(), options.CallsOnlyOwnUser());
  if (options.etcd) etcd_ = edge::NewGrpcEtcdClient(etcd_tls_.get());
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(
    const config::Options& options, std::function<void(const absl::Status&)> on_fatal) {
  const absl::StatusOr<std::shared_ptr<edge::TlsFolder>> peer_tls = OpenPeerTls(options);
  // A user who may not read the key can still have this node's ports examined.
  if (!peer_tls.ok() && !options.for_doctor) return peer_tls.status();
  RDMAD_ASSIGN_OR_RETURN(const fabric::Transports transports,
                         config::MakeTransports(options, ThreadsOfAKind(),
                                                CertificatesOf(peer_tls.value_or(nullptr))));
  std::unique_ptr<Daemon> daemon(new Daemon());
  api::NodeConfig config = {
      .name = options.node_name,
      .cluster = options.cluster,
      .join = CatalogName(options),
      .tls = !options.tls_dir.empty(),
      .encryption = config::EncryptionOf(options),
      .required = config::RequirementsOf(options),
      .host_memory_bytes = FitBudget(options.host_memory_bytes),
      .owns_pages = config::GroupLimitBytes().has_value(),
      .prepares_segments = true,
      .gpu_memory_bytes = options.gpu_memory_bytes,
      .read_pci_topology = std::bind_front(gpu::PciTopology::Read,
                                           config::NcclSettings().Find("NCCL_TOPO_FILE").text),
      .quotas = options.quotas,
      .rate_limit = options.rate_limit,
      .delta = options.delta,
      .keep = options.keep,
      .max_spare_segments = edge::MaxSpareSegments(),
      .persist = options.persist,
      .clock_offset = absl::Now() - daemon->runtime_.Now()};
  config.workspace_bytes = WorkspaceBytes(config.host_memory_bytes);
  // A doctor's daemon only tests the store, and must not claim it.
  if (!options.store.empty() && !options.for_doctor)
    config.store = disk::Path(options.store) / archive::Escape(options.cluster);
  config.removal_log = options.socket + ".removed";

  RDMAD_RETURN_IF_ERROR(daemon->OpenNetworks(options, peer_tls));
  RDMAD_ASSIGN_OR_RETURN(daemon->claim_, edge::SocketClaim::Make(options.socket));
  edge::ControlPort control_port;
  Advertisement advertised;
  if (options.listen) {
    RDMAD_ASSIGN_OR_RETURN(control_port, edge::ControlPort::Open(options));
    RDMAD_ASSIGN_OR_RETURN(daemon->peer_server_,
                           edge::GrpcServer::ForPeers(daemon->peer_tls_.get()));
    RDMAD_ASSIGN_OR_RETURN(advertised, Advertise(options, control_port.number));
    config.address = advertised.address;
  }
  RDMAD_ASSIGN_OR_RETURN(daemon->client_server_, edge::GrpcServer::ForClients());
  if (options.socket_mode) RDMAD_RETURN_IF_ERROR(daemon->claim_->SetMode(*options.socket_mode));
  LogInfo("rdmad %s: node %s, socket %s, %s, memory budget %s", ReleaseVersion(),
          Quote(config.name), Quote(options.socket),
          options.listen ? "address " + config.address + (daemon->peer_tls_ ? " with TLS" : "")
                         : "no peers",
          FormatBytes(config.host_memory_bytes));

  daemon->runtime_.RunAndWait([&] {
    daemon->handle_ =
        std::make_unique<api::NodeHandle>(daemon->runtime_, *daemon->network_, config);
    daemon->node_ =
        std::make_unique<api::Node>(*daemon->handle_, transports, std::move(on_fatal),
                                    ChooseStore(options, daemon->etcd_.get()), advertised.finder);
  });
  const api::NodeHandle& handle = *daemon->handle_;
  RDMAD_ASSIGN_OR_RETURN(daemon->listeners_, Poller::Start("rdmad-listen"));
  Poller& listeners = *daemon->listeners_;
  if (options.listen) daemon->peer_server_->Start(handle, control_port.listeners, listeners);
  daemon->client_server_->Start(handle, {daemon->claim_->rpc_listener()}, listeners);
  edge::ServeSessions(daemon->claim_->descriptor_listener(), handle, listeners);
  if (options.metrics) {
    RDMAD_ASSIGN_OR_RETURN(daemon->metrics_server_,
                           edge::MetricsServer::Start(*options.metrics, handle, listeners));
  }
  return daemon;
}

absl::StatusOr<metrics::StatusReport> Daemon::GetStatus() const {
  return edge::AskActor(handle_->node, &api::Node::GetStatus);
}

void Daemon::Drain() const { handle_->node.Send(&api::Node::Drain); }

// The order matters: first the servers, so that nothing more reaches the actors, then the actors,
// then what they used. Sessions close last, since until then a client may take its loans to be
// valid.
Daemon::~Daemon() {
  if (listeners_ != nullptr) listeners_->Stop();
  metrics_server_.reset();
  client_server_.reset();
  peer_server_.reset();
  runtime_.RunAndWait([this] { node_.reset(); });
  network_.reset();
  etcd_.reset();
  runtime_.Stop();
}

}  // namespace rdmad
