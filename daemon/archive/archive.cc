#include "daemon/archive/archive.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/catalog.h"
#include "daemon/fabric/messages.h"
#include "daemon/plan/documents.h"

namespace rdmad::archive {
namespace {

constexpr int kMaxStoreFindings = 64;  // In a status report. `rdmactl ls` shows them all.

absl::Status NoStore() {
  return Diagnose(Problem::kPeerLacksTransport, NotFound("it has no --store"));
}

wire::Response AsResponse(wire::Saved saved) {
  wire::Response response;
  *response.mutable_saved() = std::move(saved);
  return response;
}

}  // namespace

Archive::Archive(const Dependencies& deps)
    : Actor(deps.archive),
      deps_(deps),
      claim_(deps_, [this] { OnClaimChanged(); }),
      part_writes_(
          deps_, members_,
          {.on_sweep_due = [this](const auto& model,
                                  const auto& finished) { collector_.Sweep(model, finished, {}); },
           .on_written = [this] { AdmitPushes(); }}),
      collector_(deps_, claim_, [this] { return part_writes_.ListBusy(); }) {}

disk::Path Archive::FolderOf(const ModelKey& model, const wire::Version& version) const {
  return PublishedFolder(ModelFolder(deps_.store, model), version);
}

// ---- Claiming and restoring

void Archive::OnMembersChanged(const catalog::MembersRef& members) {
  members_ = members;
  claim_.OnMembersChanged(members);
  OnClaimChanged();
}

// Restores again for each new catalog, since one that was refilled from the daemons' copies may
// lack the last commits.
void Archive::OnClaimChanged() {
  if (deps_.persist && claim_.state() == StoreClaim::State::kOurs && members_->settled &&
      std::exchange(restored_catalog_, members_->catalog) != members_->catalog) {
    restorer_ = std::make_unique<Restorer>(deps_, std::bind_front(&Archive::OnRestored, this));
  }
  AdmitPushes();
}

void Archive::OnRestored(const Restorer::Found& found) {
  for (const auto& [model, entries] : found) {
    collector_.OnListed(model, entries);
    collector_.Sweep(model, {}, {});
  }
  AdmitPushes();
}

absl::Status Archive::CheckUsable() const {
  if (!has_store()) return NoStore();
  return claim_.state() == StoreClaim::State::kTaken ? claim_.why_not() : absl::OkStatus();
}

std::string Archive::ExplainWait() const {
  if (!deps_.persist || claim_.state() == StoreClaim::State::kTaken) return "";
  if (claim_.state() == StoreClaim::State::kUnknown || restorer_ == nullptr) {
    return std::string(claim_.why_not().message());
  }
  return restorer_->waiting_for();
}

// ---- Asking for a version

void Archive::Obtain(const ModelKey& model, const wire::Version& version, Reply<FolderRef> reply) {
  if (!has_store()) return reply(NoStore());
  const catalog::VersionId id = catalog::IdOf(version);
  OpenPublication& open = publications_[id];
  if (FolderRef folder = open.folder.lock()) return reply(std::move(folder));
  Enlist(open.waiters, std::move(reply));
  if (open.waiters.size() > 1) return;
  open.publication = std::make_unique<VersionWriteJob>(
      deps_, model, version, members_,
      Then<void>(std::bind_front(&Archive::OnPublished, this, id, FolderOf(model, version))));
  open.review = After(kInterestLifetime, [this, id] { DropIfUnwanted(id); });
}

void Archive::OnPublished(catalog::VersionId id, const disk::Path& folder,
                          const absl::Status& result) {
  const auto open = publications_.find(id);
  if (open == publications_.end() || open->second.waiters.empty()) return;
  const auto on_released =
      Callback<catalog::VersionId>(std::bind_front(&Archive::DropIfUnwanted, this));
  const auto owner = std::make_shared<const disk::Path>(folder);
  const FolderRef shared(owner.get(),
                         [owner, on_released, id](const disk::Path*) { on_released(id); });
  if (result.ok()) open->second.folder = shared;
  for (Reply<FolderRef>& waiter : std::exchange(open->second.waiters, {})) {
    waiter(result.ok() ? absl::StatusOr<FolderRef>(shared) : result);
  }
}

void Archive::DropIfUnwanted(catalog::VersionId id) {
  const auto found = publications_.find(id);
  if (found == publications_.end() || !found->second.folder.expired()) return;
  if (std::ranges::all_of(found->second.waiters, &Reply<FolderRef>::abandoned)) {
    publications_.erase(found);
  } else {
    found->second.review = After(kInterestLifetime, [this, id] { DropIfUnwanted(id); });
  }
}

void Archive::LoadDocuments(const ModelKey& model, const wire::Version& version,
                            Reply<std::vector<plan::DocumentRef>> reply) {
  if (!has_store()) return reply(NoStore());
  const auto load =
      [folder = FolderOf(model, version)]() -> absl::StatusOr<std::vector<plan::DocumentRef>> {
    RDMAD_ASSIGN_OR_RETURN(wire::StoredVersion record, ReadVersionRecord(folder));
    std::vector<plan::DocumentRef> documents;
    for (std::string& bytes : *record.mutable_documents()) {
      documents.push_back(std::make_shared<plan::Document>(std::move(bytes)));
    }
    return documents;
  };
  auto share = [this, model, reply = std::move(reply)](
                   const absl::StatusOr<std::vector<plan::DocumentRef>>& documents) mutable {
    if (absl::IsDataLoss(documents.status())) List({model}, {});  // So that `status` shows it.
    if (!documents.ok()) return reply(documents.status());
    std::vector<Reply<plan::DocumentRef>> added = Gather(documents->size(), std::move(reply));
    for (size_t i = 0; i < added.size(); ++i) {
      deps_.documents.Send(&plan::Documents::Add, (*documents)[i], std::move(added[i]));
    }
  };
  Offload(Work::kStore, load, Then<std::vector<plan::DocumentRef>>(std::move(share)));
}

void Archive::List(std::vector<ModelKey> models, Reply<Restorer::Found> reply) {
  if (const absl::Status usable = CheckUsable(); !usable.ok()) return reply(usable);
  const auto list = [root = deps_.store,
                     keys = std::move(models)]() -> absl::StatusOr<Restorer::Found> {
    Restorer::Found found;
    for (const ModelKey& key : keys) {
      RDMAD_ASSIGN_OR_RETURN(found[key], ListEntries(ModelFolder(root, key)));
    }
    return found;
  };
  auto note = [this, reply = std::move(reply)](absl::StatusOr<Restorer::Found> found) mutable {
    if (!found.ok()) return reply(found.status());
    for (const auto& [model, entries] : *found) collector_.OnListed(model, entries);
    reply(std::move(found));
  };
  Offload(Work::kStore, list, Then<Restorer::Found>(std::move(note)));
}

// ---- Writing

void Archive::AdmitPush(const ModelKey& model, Reply<void> reply) {
  waiting_pushes_.emplace_back(model, std::move(reply));
  AdmitPushes();
}

// A slow disk makes pushes wait. Skipping versions would not work, since two holders might never
// write the same version.
void Archive::AdmitPushes() {
  std::erase_if(waiting_pushes_, [this](auto& waiting) {
    auto& [model, reply] = waiting;
    if (const absl::Status usable = CheckUsable(); !usable.ok()) {
      reply({usable.code(), Finding::Of(usable).ToString()});
    } else if (ExplainWait().empty() &&
               part_writes_.CountUnwritten(model) < kMaxUnwrittenVersions) {
      reply(absl::OkStatus());
    }
    return !reply.pending() || reply.abandoned();
  });
}

void Archive::Persist(const ModelKey& model, const wire::Version& version, Reply<void> reply) {
  if (const absl::Status usable = CheckUsable(); !usable.ok()) return reply(usable);
  // Start at once, before the next commit can retire the version.
  if (std::ranges::any_of(version.holders(), std::bind_front(&Dependencies::IsSelf, &deps_))) {
    part_writes_.Begin(model, version, /*persistent=*/true);
  }
  auto on_obtained = [this, model, version,
                      reply = std::move(reply)](const absl::StatusOr<FolderRef>& folder) mutable {
    if (folder.ok()) return RecordDurable(model, version, std::move(reply));
    if (!absl::IsNotFound(folder.status())) return reply(folder.status());
    if (!records_.contains(model)) return reply(absl::OkStatus());
    const auto& versions = records_.at(model)->versions();
    if (versions.empty() || versions.rbegin()->sequence() <= version.sequence())
      return reply(absl::OkStatus());  // It was removed.
    Persist(model, *versions.rbegin(), std::move(reply));
  };
  Obtain(model, version, Then<FolderRef>(std::move(on_obtained)));
}

void Archive::RecordDurable(const ModelKey& model, const wire::Version& version,
                            Reply<void> reply) {
  const catalog::Catalog::Change mark = [version](wire::Model& record) {
    catalog::MarkDurable(record, version);
    return absl::OkStatus();
  };
  auto on_marked = [this, model, version, reply = std::move(reply)](
                       const absl::StatusOr<catalog::ModelRecord>& marked) mutable {
    if (absl::IsUnavailable(marked.status())) {  // The catalog's actor restarted.
      return RecordDurable(model, version, std::move(reply));
    }
    if (!marked.ok() || !deps_.IsSelf(catalog::HolderOf(version, 0))) return reply(marked.status());
    // Sweep before answering, so that the store then holds no more than it should.
    collector_.Sweep(model, {}, Reply<void>([told = std::move(reply)](const absl::Status&) mutable {
                       told(absl::OkStatus());
                     }));
  };
  deps_.catalog.Send(&catalog::Catalog::Update, model, mark, Now() + kMaxTimeout,
                     Then<catalog::ModelRecord>(std::move(on_marked)));
}

void Archive::Save(const wire::Process& /*from*/, const wire::Save& request,
                   Reply<wire::Response> reply) {
  wire::Saved answer;  // An empty answer makes the caller ask again.
  if (const absl::Status usable = CheckUsable(); !usable.ok()) {
    *answer.mutable_obstacle() = fabric::ToWire(Finding::Of(usable));
  } else if (claim_.state() == StoreClaim::State::kOurs || request.release()) {
    return part_writes_.Save(request, std::move(reply).From<wire::Saved>(AsResponse));
  }
  reply(AsResponse(std::move(answer)));
}

// ---- Retiring

void Archive::OnModelChanged(const catalog::ModelView& view) {
  if (!has_store()) return;
  const catalog::ModelRecord before = std::exchange(records_[view.key], view.record);
  if (before == view.record) return;
  part_writes_.OnModelChanged(view.key, view.record);
  if (view.record->revision() == 0) {  // The catalog has forgotten it.
    records_.erase(view.key);
    return;
  }
  // Every node purges, because the node that served the `rm` may have no store, or a read-only one.
  const wire::Model& was = before == nullptr ? wire::Model::default_instance() : *before;
  if (was.removed_through() != view.record->removed_through() ||
      !std::ranges::equal(was.removed(), view.record->removed())) {
    Purge(view.key, {});
  }
}

void Archive::Purge(const ModelKey& model, Reply<void> reply) {
  if (!CheckUsable().ok()) return reply(absl::OkStatus());
  collector_.Sweep(model, {}, std::move(reply));
}

void Archive::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_waiting_for(Printable(ExplainWait()));
  if (claim_.state() == StoreClaim::State::kTaken) {
    *report.add_store_findings() = fabric::ToApi(Finding::Of(claim_.why_not()));
  }
  for (const auto& [model, entries] : collector_.unreadable()) {
    for (const Entry& entry : entries) {
      if (report.store_findings_size() == kMaxStoreFindings) break;
      *report.add_store_findings() = fabric::ToApi(Finding::Of(entry.record.status()));
    }
  }
  reply(std::move(report));
}

}  // namespace rdmad::archive
