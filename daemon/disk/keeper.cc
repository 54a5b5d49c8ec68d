#include "daemon/disk/keeper.h"

#include <algorithm>
#include <utility>

#include "daemon/catalog/catalog.h"
#include "daemon/disk/restorer.h"
#include "daemon/log.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

constexpr absl::Duration kSweepPause = absl::Milliseconds(250);
constexpr int kMaxSweepFailures = 12;

}  // namespace

Keeper::Keeper(const NodeContext& context, const StoreClaim& claim, ListBusy list_busy)
    : Activity(context.archive.mailbox()),
      context_(context),
      claim_(claim),
      list_busy_(std::move(list_busy)) {}

void Keeper::OnListed(const ModelKey& model, const Entries& entries) {
  const Entries known = std::exchange(unreadable_[model], {});
  bool any_mended = false;
  for (const disk::Entry& entry : entries) {
    const bool was_unreadable = std::ranges::count(known, entry.path, &disk::Entry::path) > 0;
    any_mended = any_mended || (was_unreadable && entry.record.ok());
    if (!entry.is_unreadable()) continue;
    unreadable_[model].push_back(entry);
    if (was_unreadable) continue;
    LogWarning("cannot read version %d of %s: %s", entry.number, DescribeForLog(model),
               Finding::Of(entry.record.status()).ToString());
  }
  if (unreadable_[model].empty()) unreadable_.erase(model);
  if (any_mended && context_.config.persist && claim_.state() == StoreClaim::State::kOurs) {
    RestoreModel(context_, model, entries, {});
  }
}

void Keeper::Sweep(const ModelKey& model, const std::set<VersionId>& finished, Reply<void> reply) {
  const auto [entry, is_new] = sweeps_.try_emplace(model);
  Sweeping& sweep = entry->second;
  sweep.finished.insert(finished.begin(), finished.end());
  if (reply.pending()) Enlist(sweep.waiters, std::move(reply));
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
        OnListed(model, *entries);
        context_.catalog.Send(
            &Catalog::Read, model,
            Then<ModelView>(std::bind_front(&Keeper::Remove, this, model, *std::move(entries))));
      }));
}

void Keeper::Remove(const ModelKey& model, const Entries& entries,
                    const absl::StatusOr<ModelView>& view) {
  // A record that may be out of date would condemn versions that it has not heard of.
  if (!view.ok() || !view->confirmed) {
    return OnSwept(model, false, Unavailable("the catalog is out of reach"));
  }
  if (claim_.state() != StoreClaim::State::kOurs) return OnSwept(model, false, claim_.why_not());
  const std::vector<disk::Path> doomed =
      disk::ListDoomed(entries, *view->record, {list_busy_(), sweeps_.at(model).finished});
  Offload(
      Work::kStore,
      [folder = disk::ModelFolder(context_.config.store, model), doomed] {
        return disk::RemoveEntries(folder, doomed);
      },
      Then<void>([this, model, doomed](const absl::Status& removed) {
        for (const disk::Path& path : doomed) {
          if (removed.ok()) LogInfo("deleted '%s' from the store", path.string());
        }
        OnSwept(model, !doomed.empty(), removed);
      }));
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
    LogInfo("cannot tidy %s in the store: %s", DescribeForLog(model), result.message());
  auto ended = sweeps_.extract(model);
  for (Reply<void>& waiter : ended.mapped().waiters) waiter(result);
}

}  // namespace rdmad
