#include "daemon/disk/archive.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/fabric/messages.h"
#include "daemon/limits.h"
#include "daemon/store/documents.h"

namespace rdmad {
namespace {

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
    : Actor(context.archive),
      context_(context),
      deposits_(
          context, members_,
          {.on_sweep_due = [this](const auto& model,
                                  const auto& finished) { keeper_.Sweep(model, finished, {}); },
           .on_written = [this] { AdmitPushes(); }}),
      keeper_(context, [this] { return deposits_.ListBusy(); }, [this] { AdmitPushes(); }) {}

disk::Path Archive::FolderOf(const ModelKey& model, const wire::Version& version) const {
  return disk::PublishedFolder(disk::ModelFolder(context_.config.store, model), version);
}

// ---- Asking for a version

void Archive::Obtain(const ModelKey& model, const wire::Version& version, Reply<FolderRef> reply) {
  if (!has_store()) return reply(NoStore());
  const VersionId id = IdOf(version);
  OpenPublication& open = publications_[id];
  if (FolderRef folder = open.folder.lock()) return reply(std::move(folder));
  open.waiters.push_back(std::move(reply));
  if (open.waiters.size() > 1) return;
  open.publication = std::make_unique<Publication>(
      context_, model, version, members_,
      Then<void>(std::bind_front(&Archive::OnPublished, this, id, FolderOf(model, version))));
  open.review = After(kInterestLifetime, [this, id] { DropIfUnwanted(id); });
}

void Archive::OnPublished(VersionId id, const disk::Path& folder, const absl::Status& result) {
  const auto open = publications_.find(id);
  if (open == publications_.end() || open->second.waiters.empty()) return;
  const auto on_released = Callback<VersionId>(std::bind_front(&Archive::DropIfUnwanted, this));
  const auto owner = std::make_shared<const disk::Path>(folder);
  const FolderRef shared(owner.get(),
                         [owner, on_released, id](const disk::Path*) { on_released(id); });
  if (result.ok()) open->second.folder = shared;
  for (Reply<FolderRef>& waiter : std::exchange(open->second.waiters, {})) {
    waiter(result.ok() ? absl::StatusOr<FolderRef>(shared) : result);
  }
}

void Archive::DropIfUnwanted(VersionId id) {
  const auto found = publications_.find(id);
  if (found == publications_.end() || !found->second.folder.expired()) return;
  if (std::ranges::all_of(found->second.waiters, &Reply<FolderRef>::abandoned)) {
    publications_.erase(found);
  } else {
    found->second.review = After(kInterestLifetime, [this, id] { DropIfUnwanted(id); });
  }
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
  Offload(Work::kStore, load, Then<std::vector<DocumentRef>>(std::move(share)));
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
  Offload(Work::kStore, std::move(look), std::move(reply));
}

// ---- Writing

void Archive::AdmitPush(const ModelKey& model, Reply<void> reply) {
  waiting_pushes_.emplace_back(model, std::move(reply));
  AdmitPushes();
}

// Skipping versions instead would not do: two holders might never write the same one.
void Archive::AdmitPushes() {
  std::erase_if(waiting_pushes_, [this](auto& waiting) {
    auto& [model, reply] = waiting;
    if (keeper_.waiting_for().empty() && deposits_.CountUnwritten(model) < kMaxUnwrittenVersions) {
      reply(absl::OkStatus());
    }
    return !reply.pending() || reply.abandoned();
  });
}

void Archive::Persist(const ModelKey& model, const wire::Version& version, Reply<void> reply) {
  // At once, before the next commit can retire it.
  if (std::ranges::any_of(version.holders(), std::bind_front(&NodeContext::IsSelf, &context_))) {
    deposits_.Begin(model, version, /*persistent=*/true);
  }
  const bool publishes = context_.IsSelf(HolderOf(version, 0));
  auto on_obtained = [this, model, publishes, sequence = version.sequence(),
                      reply = std::move(reply)](const absl::StatusOr<FolderRef>& folder) mutable {
    if (folder.ok() && publishes) {  // So that by then the store also holds no more than it should.
      return keeper_.Sweep(model, {},
                           Reply<void>([reply = std::move(reply)](const absl::Status&) mutable {
                             reply(absl::OkStatus());
                           }));
    }
    if (!absl::IsNotFound(folder.status())) return reply(folder.status());
    if (!records_.contains(model)) return reply(absl::OkStatus());
    const auto& versions = records_.at(model)->versions();
    if (versions.empty() || versions.rbegin()->sequence() <= sequence)
      return reply(absl::OkStatus());  // By `rm`.
    Persist(model, *versions.rbegin(), std::move(reply));
  };
  Obtain(model, version, Then<FolderRef>(std::move(on_obtained)));
}

void Archive::Save(const wire::Process& /*from*/, const wire::Save& request,
                   Reply<wire::Response> reply) {
  if (has_store()) return deposits_.Save(request, std::move(reply).From<wire::Saved>(AsResponse));
  wire::Saved refusal;
  *refusal.mutable_obstacle() = ToWire(Finding::Of(NoStore()));
  reply(AsResponse(std::move(refusal)));
}

// ---- Retiring

void Archive::OnModelChanged(const ModelView& view) {
  if (!has_store()) return;
  const ModelRecord before = std::exchange(records_[view.key], view.record);
  if (before == view.record) return;
  deposits_.OnModelChanged(view.key, view.record);
  if (view.record->revision() == 0) {  // The catalog has forgotten it.
    records_.erase(view.key);
    return;
  }
  // The node that served an `rm` may have no store, or only a read-only one.
  const wire::Model& was = before == nullptr ? wire::Model::default_instance() : *before;
  if (was.removed_through() != view.record->removed_through() ||
      !std::ranges::equal(was.removed(), view.record->removed())) {
    Purge(view.key, {});
  }
}

void Archive::HasFolders(const ModelKey& model, Reply<bool> reply) {
  if (!has_store()) return reply(false);
  const auto look = [folder = disk::ModelFolder(context_.config.store, model)] {
    const auto entries = disk::ListEntries(folder);
    return entries.ok() && !entries->empty();
  };
  Offload(Work::kStore, look, std::move(reply));
}

void Archive::Purge(const ModelKey& model, Reply<void> reply) {
  if (!has_store()) return reply(absl::OkStatus());
  keeper_.Sweep(model, {}, std::move(reply));
}

void Archive::Report(Reply<StatusReport> reply) {
  StatusReport report;
  report.set_waiting_for(Printable(keeper_.waiting_for()));
  reply(std::move(report));
}

}  // namespace rdmad
