#include "daemon/archive/archive_collector.h"

#include <algorithm>
#include <utility>

#include "daemon/archive/restorer.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "transports/finding.h"

namespace rdmad::archive {
namespace {

// A failed sweep is retried for about 3 s in all, which bounds how long `rdmactl rm` waits for it.
constexpr absl::Duration kSweepPause = absl::Milliseconds(250);
constexpr int kMaxSweepFailures = 12;

}  // namespace

ArchiveCollector::ArchiveCollector(const Dependencies& deps, const StoreClaim& claim,
                                   ListBusy list_busy)
    : Activity(deps.archive.mailbox()),
      deps_(deps),
      claim_(claim),
      list_busy_(std::move(list_busy)) {}

void ArchiveCollector::OnListed(const ModelKey& model, const Entries& entries) {
  const Entries known = std::exchange(unreadable_[model], {});
  bool any_mended = false;
  for (const Entry& entry : entries) {
    const bool was_unreadable = std::ranges::count(known, entry.path, &Entry::path) > 0;
    any_mended = any_mended || (was_unreadable && entry.record.ok());
    if (!entry.is_unreadable()) continue;
    unreadable_[model].push_back(entry);
    if (was_unreadable) continue;
    LogWarning("cannot read version %d of %s: %s", entry.number, catalog::DescribeForLog(model),
               Finding::Of(entry.record.status()).ToString());
  }
  if (unreadable_[model].empty()) unreadable_.erase(model);
  if (any_mended && deps_.persist && claim_.state() == StoreClaim::State::kOurs) {
    RestoreModel(deps_, model, entries, {});
  }
}

void ArchiveCollector::Sweep(const ModelKey& model, const std::set<catalog::VersionId>& finished,
                             Reply<void> reply) {
  const auto [entry, is_new] = sweeps_.try_emplace(model);
  Sweeping& sweep = entry->second;
  sweep.finished.insert(finished.begin(), finished.end());
  if (reply.pending()) Enlist(sweep.waiters, std::move(reply));
  sweep.asked_again = true;
  if (is_new) List(model);
}

void ArchiveCollector::List(const ModelKey& model) {
  sweeps_.at(model).asked_again = false;
  Offload(
      Work::kStore, [folder = ModelFolder(deps_.store, model)] { return ListEntries(folder); },
      Then<Entries>([this, model](absl::StatusOr<Entries> entries) {
        if (!entries.ok()) return OnSwept(model, false, entries.status());
        OnListed(model, *entries);
        deps_.catalog.Send(&catalog::Catalog::Read, model,
                           Then<catalog::ModelView>(std::bind_front(&ArchiveCollector::Remove, this,
                                                                    model, *std::move(entries))));
      }));
}

void ArchiveCollector::Remove(const ModelKey& model, const Entries& entries,
                              const absl::StatusOr<catalog::ModelView>& view) {
  // An out-of-date record would have versions deleted just because it has not heard of them.
  if (!view.ok() || !view->confirmed) {
    return OnSwept(model, false, Unavailable("the catalog is out of reach"));
  }
  if (claim_.state() != StoreClaim::State::kOurs) return OnSwept(model, false, claim_.why_not());
  const std::vector<disk::Path> doomed =
      ListDoomed(entries, *view->record, {list_busy_(), sweeps_.at(model).finished});
  Offload(
      Work::kStore,
      [folder = ModelFolder(deps_.store, model), doomed] { return RemoveEntries(folder, doomed); },
      Then<void>([this, model, doomed](const absl::Status& removed) {
        for (const disk::Path& path : doomed) {
          if (removed.ok()) LogInfo("deleted '%s' from the store", path.string());
        }
        OnSwept(model, !doomed.empty(), removed);
      }));
}

void ArchiveCollector::OnSwept(const ModelKey& model, bool removed_any,
                               const absl::Status& result) {
  Sweeping& sweep = sweeps_.at(model);
  // A folder may have been renamed between the listing and its removal, so this looks again.
  if (result.ok() && (removed_any || sweep.asked_again)) return List(model);
  // If this node cannot write to the store, another may do the job meanwhile.
  if (!result.ok() && ++sweep.failures < kMaxSweepFailures) {
    sweep.pause = After(kSweepPause, [this, model] { List(model); });
    return;
  }
  if (!result.ok())
    LogInfo("cannot tidy %s in the store: %s", catalog::DescribeForLog(model), result.message());
  auto ended = sweeps_.extract(model);
  for (Reply<void>& waiter : ended.mapped().waiters) waiter(result);
}

}  // namespace rdmad::archive
