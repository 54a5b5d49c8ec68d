#include "daemon/disk/archive.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/fabric/messages.h"
#include "daemon/store/documents.h"

namespace rdmad {
namespace {

// Readers ask at least every few seconds until they have opened their files.
constexpr absl::Duration kBusyTime = absl::Seconds(5);

// A full disk is not written to again for each reader's each try.
constexpr absl::Duration kFailureMemory = absl::Seconds(3);

absl::Status NoStore() {
  return Diagnose(Problem::kPeerLacksTransport, NotFound("it has no --store"));
}

wire::Response AsResponse(wire::Saved saved) {
  wire::Response response;
  *response.mutable_saved() = std::move(saved);
  return response;
}

}  // namespace

Archive::Archive(const NodeContext& context)
    : Actor(context.archive), context_(context), keeper_(context, [this] { return ListBusy(); }) {}

disk::Path Archive::FolderOf(const ModelKey& model, const wire::Version& version) const {
  return disk::PublishedFolder(disk::ModelFolder(context_.config.store, model), version);
}

// ---- Asking for a version

void Archive::Obtain(const ModelKey& model, const wire::Version& version, Reply<disk::Path> reply) {
  if (!has_store()) return reply(NoStore());
  const VersionId id = IdOf(version);
  // Before the next commit can retire it.
  const auto is_self = std::bind_front(&NodeContext::IsSelf, &context_);
  if (context_.config.persist && FindDeposit(id) == nullptr &&
      std::ranges::any_of(version.holders(), is_self)) {
    StartDeposit(model, version, /*persistent=*/true);
  }
  OpenPublication& open = publications_[id];
  std::erase_if(open.waiters, [](const auto& waiter) { return waiter.abandoned(); });
  open.waiters.push_back(std::move(reply));
  if (open.publication != nullptr) return;
  open.publication = std::make_unique<Publication>(
      context_, model, version, members_,
      Then<void>([this, id, folder = FolderOf(model, version)](const absl::Status& result) {
        auto finished = publications_.extract(id);
        for (Reply<disk::Path>& waiter : finished.mapped().waiters) {
          waiter(result.ok() ? absl::StatusOr<disk::Path>(folder) : result);
        }
      }));
}

void Archive::LoadDocuments(const ModelKey& model, const wire::Version& version,
                            Reply<std::vector<DocumentRef>> reply) {
  if (!has_store()) return reply(NoStore());
  const auto load = [folder =
                         FolderOf(model, version)]() -> absl::StatusOr<std::vector<DocumentRef>> {
    RDMAD_ASSIGN_OR_RETURN(wire::StoredVersion record, disk::ReadVersionRecord(folder));
    std::vector<DocumentRef> documents;
    for (std::string& bytes : *record.mutable_documents()) {
      documents.push_back(std::make_shared<Document>(std::move(bytes)));
    }
    return documents;
  };
  auto share = [this, reply = std::move(reply)](
                   const absl::StatusOr<std::vector<DocumentRef>>& documents) mutable {
    if (!documents.ok()) return reply(documents.status());
    std::vector<Reply<DocumentRef>> added = Gather(documents->size(), std::move(reply));
    for (size_t i = 0; i < added.size(); ++i) {
      context_.documents.Send(&Documents::Add, (*documents)[i], std::move(added[i]));
    }
  };
  Offload(Work::kBlocking, load, Then<std::vector<DocumentRef>>(std::move(share)));
}

void Archive::Locate(v1::ListVersionsResponse versions, std::vector<disk::Path> folders,
                     Reply<v1::ListVersionsResponse> reply) {
  if (!has_store()) return reply(std::move(versions));
  auto look = [versions = std::move(versions), folders = std::move(folders)]() mutable {
    for (int i = 0; const disk::Path& folder : folders) {
      v1::VersionInfo& info = *versions.mutable_versions(i++);
      if (disk::Exists(folder).value_or(false)) info.set_folder(Printable(folder.string()));
    }
    return std::move(versions);
  };
  Offload(Work::kBlocking, std::move(look), std::move(reply));
}

// ---- Writing this node's parts

void Archive::Save(const wire::Process& /*from*/, const wire::Save& request,
                   Reply<wire::Response> reply) {
  if (!has_store()) {
    wire::Saved refusal;
    *refusal.mutable_obstacle() = ToWire(Finding::Of(NoStore()));
    return reply(AsResponse(std::move(refusal)));
  }
  const auto id = VersionId{request.version_id()};
  if (OpenDeposit* open = FindDeposit(id)) return Ask(*open, std::move(reply));

  // The caller may have heard of the commit before this node.
  auto on_view = [this, id, persistent = request.persistent() || context_.config.persist,
                  reply = std::move(reply)](const absl::StatusOr<ModelView>& view) mutable {
    if (!view.ok()) return reply(view.status());
    if (OpenDeposit* open = FindDeposit(id)) return Ask(*open, std::move(reply));
    const wire::Version* version = FindVersion(*view->record, id);
    if (version == nullptr) return reply(NotFound("it has been retired or removed"));
    Ask(StartDeposit(view->key, *version, persistent), std::move(reply));
  };
  context_.catalog.Send(&Catalog::Read, ModelKey{request.name_space(), request.model()},
                        Then<ModelView>(std::move(on_view)));
}

Archive::OpenDeposit* Archive::FindDeposit(VersionId id) {
  const auto found =
      std::ranges::find(deposits_, id, [](const auto& open) { return open.deposit->id(); });
  return found == deposits_.end() ? nullptr : &*found;
}

Archive::OpenDeposit& Archive::StartDeposit(const ModelKey& model, const wire::Version& version,
                                            bool persistent) {
  const VersionId id = IdOf(version);
  const auto on_event = Callback<VersionId>(std::bind_front(&Archive::OnDepositEvent, this));
  OpenDeposit& open = deposits_.emplace_back(OpenDeposit{std::make_unique<Deposit>(
      context_, model, version, members_, persistent, std::bind_front(on_event, id))});
  open.idle = After(kBusyTime, [this, id] { OnDepositIdle(id); });
  OnDepositEvent(id);
  return open;
}

void Archive::Ask(OpenDeposit& open, Reply<wire::Response> reply) {
  open.deposit->Ask(std::move(reply).From<wire::Saved>(AsResponse));
  if (open.deposit->failed()) return;
  open.busy = true;
  open.idle = After(kBusyTime, [this, id = open.deposit->id()] { OnDepositIdle(id); });
}

void Archive::OnDepositEvent(VersionId id) {
  // One version of a model at a time, so that they become durable in the order of their commits.
  std::set<ModelKey> writing;
  for (const OpenDeposit& open : deposits_) {
    if (open.deposit->is_writing() && writing.insert(open.deposit->model()).second)
      open.deposit->Start();
  }
  OpenDeposit* open = FindDeposit(id);
  if (open == nullptr) return;
  if (open->deposit->failed())
    open->idle = After(kFailureMemory, [this, id] { OnDepositIdle(id); });
  if (open->deposit->published()) keeper_.Sweep(open->deposit->model(), false, {});
}

void Archive::OnDepositIdle(VersionId id) {
  OpenDeposit& open = *FindDeposit(id);
  if (open.deposit->is_writing()) {
    open.idle = After(kBusyTime, [this, id] { OnDepositIdle(id); });
    return;
  }
  open.busy = false;
  Tidy(ModelKey(open.deposit->model()));
}

// ---- Retiring

// A deposit is remembered until its version retires, if its folder must then be removed.
void Archive::Tidy(const ModelKey& model) {
  const auto record = records_.find(model);
  bool sweep = false;
  std::erase_if(deposits_, [&](const OpenDeposit& open) {
    const Deposit& deposit = *open.deposit;
    if (open.busy || deposit.model() != model) return false;
    const bool retired =
        record == records_.end() || FindVersion(*record->second, deposit.id()) == nullptr;
    sweep = sweep || (deposit.publishes() && retired);
    return retired || deposit.failed() || !deposit.publishes();
  });
  if (sweep) keeper_.Sweep(model, false, {});
}

std::set<VersionId> Archive::ListBusy() const {
  std::set<VersionId> busy;
  for (const OpenDeposit& open : deposits_) {
    if (open.busy && !open.deposit->failed()) busy.insert(open.deposit->id());
  }
  return busy;
}

void Archive::OnModelChanged(const ModelView& view) {
  if (!has_store()) return;
  const ModelRecord before = std::exchange(records_[view.key], view.record);
  if (before == view.record) return;
  // The node that served the `rm` may have no store, or only a read-only one.
  if (before != nullptr && before->removals() < view.record->removals()) Purge(view.key, {});
  Tidy(view.key);
}

void Archive::Purge(const ModelKey& model, Reply<void> reply) {
  if (!has_store()) return reply(absl::OkStatus());
  keeper_.Sweep(model, /*after_removal=*/true, std::move(reply));
}

void Archive::Report(Reply<StatusReport> reply) {
  StatusReport report;
  if (keeper_.is_restoring()) report.set_waiting_for("restoring versions from the store");
  reply(std::move(report));
}

}  // namespace rdmad
