#include "daemon/disk/keeper.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/limits.h"
#include "daemon/log.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

// A store that hangs must not keep the node from working without it.
constexpr absl::Duration kScanTimeout = absl::Seconds(20);

using Found = std::map<ModelKey, std::vector<disk::Entry>>;

void ScanModel(const disk::Path& root, const disk::Path& folder, Found& found) {
  const auto entries = disk::ListEntries(folder);
  if (!entries.ok())
    return LogWarning("cannot restore: %s", Finding::Of(entries.status()).ToString());
  for (const disk::Entry& entry : *entries) {
    if (entry.record.ok()) {
      const ModelKey key = {entry.record->name_space(), entry.record->model()};
      if (disk::ModelFolder(root, key) == folder) found.try_emplace(key, *entries);
    } else if (entry.published) {
      LogWarning("cannot restore a version: %s", Finding::Of(entry.record.status()).ToString());
    }
  }
}

absl::StatusOr<Found> Scan(const disk::Path& root) {
  Found found;
  RDMAD_ASSIGN_OR_RETURN(const auto name_spaces, disk::ListNames(root));
  for (const std::string& name_space : name_spaces) {
    for (const std::string& model :
         disk::ListNames(root / name_space).value_or(std::vector<std::string>())) {
      ScanModel(root, root / name_space / model, found);
    }
  }
  return found;
}

}  // namespace

Keeper::Keeper(const NodeContext& context, ListBusy list_busy)
    : Activity(context.archive.mailbox()),
      context_(context),
      list_busy_(std::move(list_busy)),
      restoring_(context.config.persist) {
  if (!restoring_) return;
  restore_timer_ = After(kScanTimeout, [this] {
    LogWarning("the store has not answered for %s; going on without what it holds",
               FormatSeconds(kScanTimeout));
    EndRestoring();
  });
  Offload(
      Work::kBlocking, [root = context.config.store] { return Scan(root); },
      Then<Found>([this](const absl::StatusOr<Found>& found) {
        restore_timer_.Cancel();
        if (!found.ok()) LogWarning("cannot restore: %s", Finding::Of(found.status()).ToString());
        Restore(found.value_or(Found()));
      }));
}

void Keeper::Restore(const Found& found) {
  std::vector<Reply<ModelRecord>> replies =
      Gather(found.size(), Then<std::vector<ModelRecord>>([this, found](const auto& restored) {
               if (!restored.ok()) return Restore(found);  // The catalog's actor restarted.
               EndRestoring();
               for (const auto& [model, entries] : found) Sweep(model, false, {});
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

void Keeper::EndRestoring() {
  restoring_ = false;
  for (Reply<void>& waiter : std::exchange(restore_waiters_, {})) waiter(absl::OkStatus());
}

void Keeper::WhenRestored(Reply<void> reply) {
  if (!restoring_) return reply(absl::OkStatus());
  std::erase_if(restore_waiters_, [](const Reply<void>& waiter) { return waiter.abandoned(); });
  restore_waiters_.push_back(std::move(reply));
}

void Keeper::Sweep(const ModelKey& model, bool after_removal, Reply<void> reply) {
  Queue& queue = sweeps_[model];
  queue.wanted = true;
  queue.after_removal = queue.after_removal || after_removal;
  if (reply.pending()) queue.waiters.push_back(std::move(reply));
  if (!queue.running) RunSweep(model);
}

void Keeper::RunSweep(const ModelKey& model) {
  Queue taken = std::exchange(sweeps_[model], {.running = true});
  const bool after_removal = taken.after_removal;
  Reply<void> done = Then<void>(
      [this, model, waiters = std::move(taken.waiters)](const absl::Status& result) mutable {
        if (!result.ok()) {
          LogInfo("cannot tidy model %s in the store: %s", Quote(model.model), result.message());
        }
        for (Reply<void>& waiter : waiters) waiter(result);
        if (sweeps_[model].wanted) return RunSweep(model);
        sweeps_.erase(model);
      });
  auto on_listed = [this, model, after_removal,
                    done = std::move(done)](absl::StatusOr<Entries> entries) mutable {
    if (!entries.ok()) return done(entries.status());
    auto on_read = [this, listed = *std::move(entries), after_removal,
                    done = std::move(done)](const absl::StatusOr<ModelView>& view) mutable {
      if (!view.ok()) return done(view.status());
      Remove(listed, *view, after_removal, std::move(done));
    };
    context_.catalog.Send(&Catalog::Read, model, Then<ModelView>(std::move(on_read)));
  };
  Offload(
      Work::kBlocking,
      [folder = disk::ModelFolder(context_.config.store, model)] {
        return disk::ListEntries(folder);
      },
      Then<Entries>(std::move(on_listed)));
}

void Keeper::Remove(const Entries& entries, const ModelView& view, bool after_removal,
                    Reply<void> done) {
  // A record that may be out of date would condemn versions that it has not heard of.
  if (!view.catalog.ok() || !view.members->settled) {
    return done(Unavailable("the catalog is out of reach"));
  }
  Offload(
      Work::kBlocking,
      [folder = disk::ModelFolder(context_.config.store, view.key),
       doomed = disk::ListDoomed(entries, *view.record, {list_busy_(), after_removal})] {
        return disk::RemoveEntries(folder, doomed);
      },
      std::move(done));
}

}  // namespace rdmad
