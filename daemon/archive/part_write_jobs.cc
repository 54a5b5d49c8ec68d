#include "daemon/archive/part_write_jobs.h"

#include <algorithm>
#include <utility>

#include "daemon/archive/version_write_job.h"
#include "daemon/catalog/catalog.h"

namespace rdmad::archive {
namespace {

// A failure is remembered for this long, so that a full disk is not written to again for every
// retry of every reader.
constexpr absl::Duration kFailureMemory = absl::Seconds(3);

// IDs of this node's own interests. A VersionWriteJob's ID is random.
constexpr uint64_t kUntilFirstAsked = 0;
constexpr uint64_t kInFailure = 1;

constexpr size_t kMaxInterests = 65'536;

}  // namespace

PartWriteJobs::PartWriteJobs(const Dependencies& deps, const catalog::MembersRef& members,
                             Listeners listeners)
    : Activity(deps.archive.mailbox()),
      deps_(deps),
      members_(members),
      listeners_(std::move(listeners)) {}

void PartWriteJobs::Begin(const ModelKey& model, const wire::Version& version, bool persistent) {
  const catalog::VersionId id = catalog::IdOf(version);
  if (Find(model, id) != nullptr) return;
  const auto on_event =
      Callback<catalog::VersionId>(std::bind_front(&PartWriteJobs::OnDepositEvent, this, model));
  Open& open = models_[model].deposits.emplace_back(Open{std::make_unique<PartWriteJob>(
      deps_, model, version, members_, persistent, std::bind_front(on_event, id))});
  open.interests[kUntilFirstAsked] =
      After(kInterestLifetime, [this, model, id] { Release(model, id, kUntilFirstAsked); });
  if (open.deposit->publishes()) models_[model].to_sweep.insert(id);
  Review(model);
}

void PartWriteJobs::Save(const wire::Save& request, Reply<wire::Saved> reply) {
  const ModelKey model = {request.name_space(), request.model()};
  const auto id = catalog::VersionId{request.version_id()};
  if (request.release()) {
    Release(model, id, request.interest());
    return reply(wire::Saved());
  }
  if (Open* open = Find(model, id)) return Ask(*open, request.interest(), std::move(reply));

  auto on_view = [this, model, id, request, reply = std::move(reply)](
                     const absl::StatusOr<catalog::ModelView>& view) mutable {
    if (!view.ok()) return reply(view.status());
    if (const wire::Version* version = catalog::FindVersion(*view->record, id)) {
      Begin(model, *version, request.persistent() || deps_.persist);
    }
    if (Open* open = Find(model, id)) return Ask(*open, request.interest(), std::move(reply));
    // This node may not have heard of the commit yet. An empty answer makes the caller ask again.
    if (view->record->last_sequence() < request.sequence()) return reply(wire::Saved());
    reply(NotFound("it has been retired or removed"));
  };
  deps_.catalog.Send(&catalog::Catalog::Read, model, Then<catalog::ModelView>(std::move(on_view)));
}

void PartWriteJobs::OnModelChanged(const ModelKey& model, const catalog::ModelRecord& record) {
  models_[model].record = record;
  Review(model);
  if (record->revision() == 0 && models_.at(model).deposits.empty()) models_.erase(model);
}

size_t PartWriteJobs::CountUnwritten(const ModelKey& model) const {
  const auto found = models_.find(model);
  if (found == models_.end()) return 0;
  return std::ranges::count_if(found->second.deposits,
                               [](const Open& open) { return open.deposit->is_writing(); });
}

std::set<catalog::VersionId> PartWriteJobs::ListBusy() const {
  std::set<catalog::VersionId> busy;
  for (const auto& [key, model] : models_) {
    for (const Open& open : model.deposits) {
      if (!open.deposit->failed()) busy.insert(open.deposit->id());
    }
  }
  return busy;
}

PartWriteJobs::Open* PartWriteJobs::Find(const ModelKey& model, catalog::VersionId id) {
  const auto found = models_.find(model);
  if (found == models_.end()) return nullptr;
  std::list<Open>& deposits = found->second.deposits;
  const auto open = std::ranges::find(deposits, id, [](const Open& o) { return o.deposit->id(); });
  return open == deposits.end() ? nullptr : &*open;
}

void PartWriteJobs::Ask(Open& open, uint64_t interest, Reply<wire::Saved> reply) {
  PartWriteJob& deposit = *open.deposit;
  deposit.Ask(std::move(reply));
  if (deposit.failed() || open.interests.size() >= kMaxInterests) return;
  open.interests.erase(kUntilFirstAsked);
  open.interests[interest] =
      After(kInterestLifetime, [this, model = deposit.model(), id = deposit.id(), interest] {
        Release(model, id, interest);
      });
}

void PartWriteJobs::Release(const ModelKey& model, catalog::VersionId id, uint64_t interest) {
  Open* open = Find(model, id);
  if (open != nullptr && open->interests.erase(interest) > 0) Review(model);
}

void PartWriteJobs::OnDepositEvent(const ModelKey& model, catalog::VersionId id) {
  Open* open = Find(model, id);
  if (open != nullptr && open->deposit->failed()) {
    open->interests.clear();
    open->interests[kInFailure] =
        After(kFailureMemory, [this, model, id] { Release(model, id, kInFailure); });
  }
  if (open != nullptr && open->deposit->published()) listeners_.on_sweep_due(model, {});
  Review(model);
}

void PartWriteJobs::Review(const ModelKey& key) {
  if (!models_.contains(key)) return;
  auto& [record, deposits, to_sweep] = models_.at(key);
  for (const Open& open : deposits) {
    if (catalog::WasRemoved(*record, open.deposit->id(), open.deposit->sequence()))
      open.deposit->Cancel();
  }
  std::erase_if(deposits, [](const Open& open) {
    return open.interests.empty() && !open.deposit->is_writing();
  });

  // One at a time, so that versions become durable in the order of their commits.
  const auto next =
      std::ranges::find_if(deposits, [](const Open& open) { return open.deposit->is_writing(); });
  if (next != deposits.end()) next->deposit->Start();
  listeners_.on_written();

  std::set<catalog::VersionId> finished;
  for (const catalog::VersionId id : to_sweep) {
    if (catalog::FindVersion(*record, id) == nullptr && Find(key, id) == nullptr)
      finished.insert(id);
  }
  std::erase_if(to_sweep, [&](catalog::VersionId id) { return finished.contains(id); });
  if (!finished.empty()) listeners_.on_sweep_due(key, finished);
}

}  // namespace rdmad::archive
