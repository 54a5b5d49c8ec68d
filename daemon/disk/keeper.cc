#include "daemon/disk/keeper.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/limits.h"
#include "daemon/log.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

constexpr absl::Duration kScanPause = absl::Seconds(2);
constexpr absl::Duration kSweepPause = absl::Milliseconds(250);
constexpr int kMaxSweepFailures = 12;

using Found = std::map<ModelKey, std::vector<disk::Entry>>;

absl::Status ScanModel(const disk::Path& root, const disk::Path& folder, Found& found) {
  RDMAD_ASSIGN_OR_RETURN(const auto entries, disk::ListEntries(folder));
  for (const disk::Entry& entry : entries) {
    if (entry.record.ok()) {
      const ModelKey key = {entry.record->name_space(), entry.record->model()};
      if (disk::ModelFolder(root, key) == folder) found.try_emplace(key, entries);
    } else if (entry.published) {
      LogWarning("cannot restore a version: %s", Finding::Of(entry.record.status()).ToString());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Found> ScanAll(const disk::Path& root) {
  Found found;
  RDMAD_ASSIGN_OR_RETURN(const auto name_spaces, disk::ListNames(root));
  for (const std::string& name_space : name_spaces) {
    RDMAD_ASSIGN_OR_RETURN(const auto models, disk::ListNames(root / name_space));
    for (const std::string& model : models) {
      RDMAD_RETURN_IF_ERROR(ScanModel(root, root / name_space / model, found));
    }
  }
  return found;
}

}  // namespace

Keeper::Keeper(const NodeContext& context, ListBusy list_busy, std::function<void()> on_restored)
    : Activity(context.archive.mailbox()),
      context_(context),
      list_busy_(std::move(list_busy)),
      on_restored_(std::move(on_restored)) {
  if (!context.config.persist) return;
  waiting_for_ = "restoring versions from the store";
  Scan();
}

void Keeper::Scan() {
  Offload(
      Work::kStore, [root = context_.config.store] { return ScanAll(root); },
      Then<Found>([this](const absl::StatusOr<Found>& found) {
        if (found.ok()) return Restore(*found);
        const std::string why = absl::StrCat("cannot restore versions from the store: ",
                                             Finding::Of(found.status()).ToString());
        if (std::exchange(waiting_for_, why) != why) LogWarning("%s", why);
        scan_pause_ = After(kScanPause, [this] { Scan(); });
      }));
}

void Keeper::Restore(const Found& found) {
  std::vector<Reply<ModelRecord>> replies =
      Gather(found.size(), Then<std::vector<ModelRecord>>([this, found](const auto& restored) {
               if (!restored.ok()) return Restore(found);  // The catalog's actor restarted.
               waiting_for_.clear();
               on_restored_();
               for (const auto& [model, entries] : found) Sweep(model, {}, {});
             }));
  for (size_t i = 0; const auto& [model, entries] : found) {
    const Catalog::Change restore = [listed = entries](wire::Model& record) {
      disk::Restore(listed, record);
      return absl::OkStatus();
    };
    context_.catalog.Send(&Catalog::Update, model, restore, Now() + kMaxTimeout,
                          std::move(replies[i++]));
  }
}

void Keeper::Sweep(const ModelKey& model, const std::set<VersionId>& finished, Reply<void> reply) {
  const auto [entry, is_new] = sweeps_.try_emplace(model);
  Sweeping& sweep = entry->second;
  sweep.finished.insert(finished.begin(), finished.end());
  if (reply.pending()) sweep.waiters.push_back(std::move(reply));
  sweep.asked_again = true;
  if (is_new) List(model);
}

void Keeper::List(const ModelKey& model) {
  sweeps_.at(model).asked_again = false;
  Offload(
      Work::kStore,
      [folder = disk::ModelFolder(context_.config.store, model)] {
        return disk::ListEntries(folder);
      },
      Then<Entries>([this, model](absl::StatusOr<Entries> entries) {
        if (!entries.ok()) return OnSwept(model, false, entries.status());
        context_.catalog.Send(
            &Catalog::Read, model,
            Then<ModelView>(std::bind_front(&Keeper::Remove, this, model, *std::move(entries))));
      }));
}

void Keeper::Remove(const ModelKey& model, const Entries& entries,
                    const absl::StatusOr<ModelView>& view) {
  // A record that may be out of date would condemn versions that it has not heard of.
  if (!view.ok() || !view->catalog.ok() || !view->members->settled) {
    return OnSwept(model, false, Unavailable("the catalog is out of reach"));
  }
  const std::vector<disk::Path> doomed =
      disk::ListDoomed(entries, *view->record, {list_busy_(), sweeps_.at(model).finished});
  Offload(
      Work::kStore,
      [folder = disk::ModelFolder(context_.config.store, model), doomed] {
        return disk::RemoveEntries(folder, doomed);
      },
      Then<void>(std::bind_front(&Keeper::OnSwept, this, model, !doomed.empty())));
}

void Keeper::OnSwept(const ModelKey& model, bool removed_any, const absl::Status& result) {
  Sweeping& sweep = sweeps_.at(model);
  // A folder may have been renamed between the listing and its removal, so this looks again.
  if (result.ok() && (removed_any || sweep.asked_again)) return List(model);
  // If this node cannot write to the store, another may do the job meanwhile.
  if (!result.ok() && ++sweep.failures < kMaxSweepFailures) {
    sweep.pause = After(kSweepPause, [this, model] { List(model); });
    return;
  }
  if (!result.ok())
    LogInfo("cannot tidy model %s in the store: %s", Quote(model.model), result.message());
  auto ended = sweeps_.extract(model);
  for (Reply<void>& waiter : ended.mapped().waiters) waiter(result);
}

}  // namespace rdmad
