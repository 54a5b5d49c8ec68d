#include "daemon/disk/restorer.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/catalog/catalog.h"
#include "daemon/disk/retention.h"
#include "daemon/limits.h"
#include "daemon/log.h"
#include "transports/finding.h"

namespace rdmad {
namespace {

constexpr absl::Duration kScanPause = absl::Seconds(2);

absl::Status ScanModel(const disk::Path& root, const disk::Path& folder, Restorer::Found& found) {
  RDMAD_ASSIGN_OR_RETURN(const auto entries, disk::ListEntries(folder));
  for (const disk::Entry& entry : entries) {
    if (!entry.published) continue;
    const std::optional<ModelKey> key =
        entry.record.ok() ? ModelKey{entry.record->name_space(), entry.record->model()}
                          : disk::ModelOf(root, folder);
    if (key && disk::ModelFolder(root, *key) == folder) {
      found.try_emplace(*key, entries);
    } else if (!entry.record.ok()) {
      LogWarning("cannot restore a version: %s", Finding::Of(entry.record.status()).ToString());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Restorer::Found> ScanAll(const disk::Path& root) {
  Restorer::Found found;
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

Restorer::Restorer(const NodeContext& context, std::function<void(const Found&)> on_restored)
    : Activity(context.archive.mailbox()), context_(context), on_restored_(std::move(on_restored)) {
  Scan();
}

void Restorer::Scan() {
  Offload(
      Work::kStore, [root = context_.config.store] { return ScanAll(root); },
      Then<Found>([this](const absl::StatusOr<Found>& found) {
        if (found.ok()) return Restore(*found);
        const std::string why = absl::StrCat("cannot restore versions from the store: ",
                                             Finding::Of(found.status()).ToString());
        if (std::exchange(waiting_for_, why) != why) LogWarning("%s", why);
        pause_ = After(kScanPause, [this] { Scan(); });
      }));
}

void Restorer::Restore(const Found& found) {
  std::vector<Reply<ModelRecord>> replies =
      Gather(found.size(), Then<std::vector<ModelRecord>>([this, found](const auto& restored) {
               if (!restored.ok()) return Restore(found);  // The catalog's actor restarted.
               waiting_for_.clear();
               on_restored_(found);
             }));
  for (size_t i = 0; const auto& [model, entries] : found) {
    RestoreModel(context_, model, entries, std::move(replies[i++]));
  }
}

void RestoreModel(const NodeContext& context, const ModelKey& model,
                  std::vector<disk::Entry> entries, Reply<ModelRecord> reply) {
  const Catalog::Change restore = [listed = std::move(entries)](wire::Model& record) {
    disk::Restore(listed, record);
    return absl::OkStatus();
  };
  auto log = [model, restore](ModelRecord before) {
    wire::Model after = *before;
    restore(after).IgnoreError();
    for (const wire::Version& version : after.versions()) {
      if (FindVersion(*before, IdOf(version)) != nullptr) continue;
      LogInfo("restored %s from the store", DescribeForLog(model, version.run(), version.number()));
    }
    return before;
  };
  context.catalog.Send(&Catalog::Update, model, restore, context.runtime.Now() + kMaxTimeout,
                       std::move(reply).From<ModelRecord>(std::move(log)));
}

}  // namespace rdmad
