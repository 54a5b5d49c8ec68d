#include "daemon/api/node.h"

#include <utility>

#include "common/version.h"
#include "daemon/archive/archive.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/catalog_host.h"
#include "daemon/catalog/roster.h"
#include "daemon/fabric/reachability.h"
#include "daemon/memory/memory.h"
#include "daemon/metrics/monitor.h"
#include "daemon/parts/versions.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/planner.h"
#include "daemon/pull/pull_service.h"
#include "daemon/push/committer.h"
#include "daemon/push/pushes.h"
#include "daemon/rpc/encryption.h"
#include "daemon/serve/piece_server.h"

namespace rdmad::api {
namespace {

catalog::CatalogHost::Dependencies CatalogHostDependencies(const NodeHandle& node) {
  return {
      .catalog_host = node.catalog_host,
      .self = node.self,
      .address = node.config.address,
      .join = node.config.join,
  };
}

parts::Versions::Dependencies VersionsDependencies(const NodeHandle& node) {
  return {
      .versions = node.versions,
      .catalog = node.catalog,
      .memory = node.memory,
      .node_name = node.config.name,
  };
}

push::Committer::Dependencies CommitterDependencies(const NodeHandle& node) {
  return {
      .committer = node.committer,
      .catalog = node.catalog,
      .planner = node.planner,
      .peers = node.peers,
      .clock = node.clock,
      .persist = node.config.persist,
  };
}

fabric::Reachability::Dependencies ReachabilityDependencies(const NodeHandle& node) {
  return {
      .reachability = node.reachability,
      .catalog = node.catalog,
      .self = node.self,
      .peers = node.peers,
      .address = node.config.address,
      .join = node.config.join,
  };
}

catalog::Dependencies CatalogDependencies(const NodeHandle& node) {
  return {
      .catalog = node.catalog,
      .self = node.self,
      .peers = node.peers,
      .clock = node.clock,
      .cluster = node.config.cluster,
      .address = node.config.address,
      .join = node.config.join,
      .removal_log = node.config.removal_log,
  };
}

memory::Dependencies MemoryDependencies(const NodeHandle& node) {
  return {
      .memory = node.memory,
      .monitor = node.monitor,
      .node_name = node.config.name,
      .gpus = node.gpus,
      .host_memory_bytes = node.config.host_memory_bytes,
      .owns_pages = node.config.owns_pages,
      .prepares_segments = node.config.prepares_segments,
      .gpu_memory_bytes = node.config.gpu_memory_bytes,
      .quotas = node.config.quotas,
      .max_spare_segments = node.config.max_spare_segments,
  };
}

fabric::Dependencies FabricDependencies(const NodeHandle& node) {
  return {
      .fabric = node.fabric,
      .runtime = node.runtime,
      .self = node.self,
      .peers = node.peers,
      .gpus = node.gpus,
      .gpu_memory_bytes = node.config.gpu_memory_bytes,
      .required = node.config.required,
  };
}

archive::Dependencies ArchiveDependencies(const NodeHandle& node) {
  return {
      .archive = node.archive,
      .catalog = node.catalog,
      .documents = node.documents,
      .planner = node.planner,
      .versions = node.versions,
      .runtime = node.runtime,
      .self = node.self,
      .peers = node.peers,
      .store = node.config.store,
      .persist = node.config.persist,
  };
}

push::Dependencies PushesDependencies(const NodeHandle& node) {
  return {
      .pushes = node.pushes,
      .archive = node.archive,
      .catalog = node.catalog,
      .committer = node.committer,
      .documents = node.documents,
      .memory = node.memory,
      .monitor = node.monitor,
      .planner = node.planner,
      .roster = node.roster,
      .versions = node.versions,
      .peers = node.peers,
      .self = node.self,
      .gpus = node.gpus,
      .workspace = node.workspace,
      .owns_pages = node.config.owns_pages,
      .persist = node.config.persist,
  };
}

pull::Dependencies PullServiceDependencies(const NodeHandle& node) {
  return {
      .pull_service = node.pull_service,
      .archive = node.archive,
      .catalog = node.catalog,
      .documents = node.documents,
      .fabric = node.fabric,
      .memory = node.memory,
      .monitor = node.monitor,
      .planner = node.planner,
      .roster = node.roster,
      .versions = node.versions,
      .runtime = node.runtime,
      .self = node.self,
      .peers = node.peers,
      .clock = node.clock,
      .gpus = node.gpus,
      .workspace = node.workspace,
      .rate_limit = node.config.rate_limit,
      .delta = node.config.delta,
      .store = node.config.store,
  };
}

serve::Dependencies PieceServerDependencies(const NodeHandle& node) {
  return {
      .piece_server = node.piece_server,
      .fabric = node.fabric,
      .monitor = node.monitor,
      .versions = node.versions,
      .node_name = node.config.name,
      .gpus = node.gpus,
      .find_copies =
          [pulls = node.pull_service](uint64_t version_id,
                                      Reply<std::vector<engine::PieceTableRef>> reply) {
            pulls.Send(&pull::PullService::FindCopies, catalog::VersionId{version_id},
                       std::move(reply));
          },
      .rate_limit = node.config.rate_limit,
  };
}

catalog::Catalog::Listeners CatalogListeners(const NodeHandle& node) {
  return {
      .on_members =
          [&node](const catalog::MembersRef& members) {
            node.fabric.Send(&fabric::Fabric::OnMembersChanged, members);
            node.reachability.Send(&fabric::Reachability::OnMembersChanged, members);
            node.piece_server.Send(&serve::PieceServer::OnMembersChanged, members);
            node.archive.Send(&archive::Archive::OnMembersChanged, members);
            node.versions.Send(&parts::Versions::OnMembersChanged, members);
            node.pull_service.Send(&pull::PullService::OnMembersChanged, members);
            node.pushes.Send(&push::Pushes::OnMembersChanged, members);
          },
      .on_model =
          [&node](const catalog::ModelView& view) {
            // Versions must get the record first, before a push that saw it can call MarkCommitted.
            node.versions.Send(&parts::Versions::OnModelChanged, view);
            node.pull_service.Send(&pull::PullService::OnModelChanged, view);
            node.archive.Send(&archive::Archive::OnModelChanged, view);
            node.roster.Send(&catalog::Roster::OnModelChanged, view);
            node.pushes.Send(&push::Pushes::OnModelChanged, view);
          },
      .on_start =
          [&node] {
            node.reachability.Send(&fabric::Reachability::AnnounceAgain);
            node.roster.Send(&catalog::Roster::AnnounceAgain);
            node.pushes.Send(&push::Pushes::AnnounceAgain);
            node.pull_service.Send(&pull::PullService::AnnounceAgain);
          },
  };
}

// Copies of other nodes' versions are evicted before this node's own versions, which nobody else
// has.
std::vector<memory::Memory::EvictableLister> MemoryOwners(const NodeHandle& node) {
  return {
      [&node](Reply<memory::EvictionCandidates> reply) {
        node.pull_service.Send(&pull::PullService::ListEvictable, std::move(reply));
      },
      [&node](Reply<memory::EvictionCandidates> reply) {
        node.versions.Send(&parts::Versions::ListEvictable, std::move(reply));
      },
  };
}

}  // namespace

template <typename A, typename... Args>
void Node::Start(const ActorRef<A>& address, OnFailure policy, const Args&... args) {
  supervisor_.Start(address.mailbox(), policy, [args...] { return std::make_unique<A>(args...); });
}

Node::Node(const NodeHandle& node, const fabric::Transports& transports,
           std::function<void(const absl::Status&)> on_fatal, StoreFactory new_store,
           const rpc::AddressFinder& address_finder)
    : Actor(node.node), node_(node), supervisor_(mailbox()) {
  mailbox()->Attach(*this, std::move(on_fatal));

  // These know what is on loan, or hold what cannot be learned again.
  Start(node.memory, OnFailure::kEscalate, MemoryDependencies(node), MemoryOwners(node));
  Start(node.versions, OnFailure::kEscalate, VersionsDependencies(node));
  Start(node.pushes, OnFailure::kEscalate, PushesDependencies(node));
  Start(node.pull_service, OnFailure::kEscalate, PullServiceDependencies(node));
  Start(node.roster, OnFailure::kEscalate, node.roster, node.catalog, node.self);
  Start(node.documents, OnFailure::kEscalate, node.documents, node.peers, node.workspace);
  Start(node.fabric, OnFailure::kEscalate, FabricDependencies(node), transports);
  Start(node.archive, OnFailure::kEscalate, ArchiveDependencies(node));
  Start(node.reachability, OnFailure::kEscalate, ReachabilityDependencies(node), address_finder);

  // These hold only caches and soft state.
  Start(node.monitor, OnFailure::kRestart, node.monitor, node.clock);
  Start(node.planner, OnFailure::kRestart, node.planner, node.documents, node.workspace);
  Start(node.committer, OnFailure::kRestart, CommitterDependencies(node));
  Start(node.piece_server, OnFailure::kRestart, PieceServerDependencies(node));
  Start(node.catalog_host, OnFailure::kRestart, CatalogHostDependencies(node));
  supervisor_.Start(
      node.catalog.mailbox(), OnFailure::kRestart, [&node, new_store = std::move(new_store)] {
        const catalog::Dependencies deps = CatalogDependencies(node);
        return std::make_unique<catalog::Catalog>(deps, new_store(deps), CatalogListeners(node));
      });
}

Node::~Node() { mailbox()->Detach(); }

void Node::GetStatus(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport own;
  own.set_node(node_.config.name);
  own.set_release(ReleaseVersion());
  own.set_tls(node_.config.tls);
  own.set_encrypt(rpc::NameOf(node_.config.encryption));
  metrics::ReportChildren(supervisor_, own);
  // A shortage is the likely cause of whatever the actors wait for.
  const std::string overriding_cause =
      draining_ ? "it is stopping, once the transfers under way have ended" : shortage_;
  auto merge = [own, overriding_cause, &monitor = node_.monitor, reply = std::move(reply)](
                   const absl::StatusOr<std::vector<metrics::StatusReport>>& reports) mutable {
    if (!reports.ok()) return reply(reports.status());
    uint64_t pool_bytes = 0;
    for (const metrics::StatusReport& report : *reports) {
      own.MergeFrom(report);
      pool_bytes += report.memory().pool_bytes();
    }
    own.mutable_memory()->set_pool_bytes(pool_bytes);
    if (!overriding_cause.empty()) own.set_waiting_for(overriding_cause);
    own.set_ready(own.waiting_for().empty());
    monitor.Send(&metrics::Monitor::Complete, std::move(own), std::move(reply));
  };
  const auto ask = [&]<typename... A>(const ActorRef<A>&... actors) {
    auto replies =
        Gather(sizeof...(A), Reply<std::vector<metrics::StatusReport>>(std::move(merge)));
    size_t next = 0;
    (actors.Send(&A::Report, std::move(replies[next++])), ...);
  };
  ask(node_.memory, node_.versions, node_.pushes, node_.pull_service, node_.piece_server,
      node_.reachability, node_.archive, node_.fabric, node_.catalog);
}

void Node::Drain() {
  draining_ = true;
  node_.pushes.Send(&push::Pushes::Drain);
  node_.pull_service.Send(&pull::PullService::Drain);
  node_.piece_server.Send(&serve::PieceServer::Drain);
}

void OpenSession(const NodeHandle& node, const SessionInfo& session) {
  node.memory.Send(&memory::Memory::OnSessionOpened, session.id);
  node.roster.Send(&catalog::Roster::OnSessionOpened, session);
  node.documents.Send(&plan::Documents::OnSessionOpened, session);
  node.pushes.Send(&push::Pushes::OnSessionOpened, session);
  node.pull_service.Send(&pull::PullService::OnSessionOpened, session);
}

void CloseSession(const NodeHandle& node, SessionId session) {
  node.memory.Send(&memory::Memory::OnSessionClosed, session);
  node.roster.Send(&catalog::Roster::OnSessionClosed, session);
  node.documents.Send(&plan::Documents::OnSessionClosed, session);
  node.pushes.Send(&push::Pushes::OnSessionClosed, session);
  node.pull_service.Send(&pull::PullService::OnSessionClosed, session);
}

}  // namespace rdmad::api
