#include "daemon/node.h"

#include <utility>

#include "common/version.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/catalog_host.h"
#include "daemon/catalog/roster.h"
#include "daemon/disk/archive.h"
#include "daemon/monitor/monitor.h"
#include "daemon/network/encryption.h"
#include "daemon/network/reachability.h"
#include "daemon/planner/planner.h"
#include "daemon/push/committer.h"
#include "daemon/push/pushes.h"
#include "daemon/store/documents.h"
#include "daemon/store/memory.h"
#include "daemon/store/versions.h"
#include "daemon/transfer/scheduler.h"
#include "daemon/transfer/supplier.h"

namespace rdmad {
namespace {

Catalog::Listeners CatalogListeners(const NodeContext& context) {
  return {
      .on_members =
          [&context](const MembersRef& members) {
            context.fabric.Send(&Fabric::OnMembersChanged, members);
            context.reachability.Send(&Reachability::OnMembersChanged, members);
            context.supplier.Send(&Supplier::OnMembersChanged, members);
            context.archive.Send(&Archive::OnMembersChanged, members);
            context.versions.Send(&Versions::OnMembersChanged, members);
            context.scheduler.Send(&Scheduler::OnMembersChanged, members);
            context.pushes.Send(&Pushes::OnMembersChanged, members);
          },
      .on_model =
          [&context](const ModelView& view) {
            // Versions must have a record before a push that saw it says "committed".
            context.versions.Send(&Versions::OnModelChanged, view);
            context.scheduler.Send(&Scheduler::OnModelChanged, view);
            context.archive.Send(&Archive::OnModelChanged, view);
            context.roster.Send(&Roster::OnModelChanged, view);
            context.pushes.Send(&Pushes::OnModelChanged, view);
          },
      .on_start =
          [&context] {
            context.reachability.Send(&Reachability::AnnounceAgain);
            context.roster.Send(&Roster::AnnounceAgain);
            context.pushes.Send(&Pushes::AnnounceAgain);
            context.scheduler.Send(&Scheduler::AnnounceAgain);
          },
  };
}

// Copies of other nodes' versions go before this node's own, which nobody else has.
std::vector<Memory::Surveyor> MemoryOwners(const NodeContext& context) {
  return {
      [&context](Reply<Holdings> reply) {
        context.scheduler.Send(&Scheduler::Survey, std::move(reply));
      },
      [&context](Reply<Holdings> reply) {
        context.versions.Send(&Versions::Survey, std::move(reply));
      },
  };
}

}  // namespace

template <typename A, typename... Args>
void Node::Start(const ActorRef<A>& address, OnFailure policy, const Args&... args) {
  supervisor_.Start(address.mailbox(), policy,
                    [this, args...] { return std::make_unique<A>(context_, args...); });
}

Node::Node(const NodeContext& context, const Transports& transports,
           std::function<void(const absl::Status&)> on_fatal, StoreFactory new_store,
           const AddressFinder& address_finder)
    : Actor(context.node), context_(context), supervisor_(mailbox()) {
  mailbox()->Attach(*this, std::move(on_fatal));

  // These know what is on loan, or hold what cannot be learned again.
  Start(context.memory, OnFailure::kEscalate, MemoryOwners(context));
  Start(context.versions, OnFailure::kEscalate);
  Start(context.pushes, OnFailure::kEscalate);
  Start(context.scheduler, OnFailure::kEscalate);
  Start(context.roster, OnFailure::kEscalate);
  Start(context.documents, OnFailure::kEscalate);
  Start(context.fabric, OnFailure::kEscalate, transports);
  Start(context.archive, OnFailure::kEscalate);
  Start(context.reachability, OnFailure::kEscalate, address_finder);

  // These hold only caches and soft state.
  Start(context.monitor, OnFailure::kRestart);
  Start(context.planner, OnFailure::kRestart);
  Start(context.committer, OnFailure::kRestart);
  Start(context.supplier, OnFailure::kRestart);
  Start(context.catalog_host, OnFailure::kRestart);
  supervisor_.Start(
      context.catalog.mailbox(), OnFailure::kRestart, [&context, new_store = std::move(new_store)] {
        return std::make_unique<Catalog>(context, new_store(context), CatalogListeners(context));
      });
}

Node::~Node() { mailbox()->Detach(); }

void Node::GetStatus(Reply<StatusReport> reply) {
  StatusReport own;
  own.set_node(context_.config.name);
  own.set_release(ReleaseVersion());
  own.set_tls(context_.config.tls);
  own.set_encrypt(NameOf(context_.config.encryption));
  ReportChildren(supervisor_, own);
  // A shortage is the likely cause of whatever the actors wait for.
  const std::string overriding_cause =
      draining_ ? "it is stopping, once the transfers under way have ended" : shortage_;
  auto merge = [own, overriding_cause, &monitor = context_.monitor, reply = std::move(reply)](
                   const absl::StatusOr<std::vector<StatusReport>>& reports) mutable {
    if (!reports.ok()) return reply(reports.status());
    uint64_t pool_bytes = 0;
    for (const StatusReport& report : *reports) {
      own.MergeFrom(report);
      pool_bytes += report.memory().pool_bytes();
    }
    own.mutable_memory()->set_pool_bytes(pool_bytes);
    if (!overriding_cause.empty()) own.set_waiting_for(overriding_cause);
    own.set_ready(own.waiting_for().empty());
    monitor.Send(&Monitor::Complete, std::move(own), std::move(reply));
  };
  const auto ask = [&]<typename... A>(const ActorRef<A>&... actors) {
    auto replies = Gather(sizeof...(A), Reply<std::vector<StatusReport>>(std::move(merge)));
    size_t next = 0;
    (actors.Send(&A::Report, std::move(replies[next++])), ...);
  };
  ask(context_.memory, context_.versions, context_.pushes, context_.scheduler, context_.supplier,
      context_.reachability, context_.archive, context_.fabric, context_.catalog);
}

void Node::Drain() {
  draining_ = true;
  context_.pushes.Send(&Pushes::Drain);
  context_.scheduler.Send(&Scheduler::Drain);
  context_.supplier.Send(&Supplier::Drain);
}

void OpenSession(const NodeContext& context, const SessionInfo& session) {
  context.roster.Send(&Roster::OnSessionOpened, session);
  context.documents.Send(&Documents::OnSessionOpened, session);
  context.pushes.Send(&Pushes::OnSessionOpened, session);
  context.scheduler.Send(&Scheduler::OnSessionOpened, session);
}

void CloseSession(const NodeContext& context, SessionId session) {
  context.roster.Send(&Roster::OnSessionClosed, session);
  context.documents.Send(&Documents::OnSessionClosed, session);
  context.pushes.Send(&Pushes::OnSessionClosed, session);
  context.scheduler.Send(&Scheduler::OnSessionClosed, session);
}

}  // namespace rdmad
