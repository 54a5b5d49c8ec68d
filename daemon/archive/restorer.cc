#include "daemon/archive/restorer.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/archive/retention.h"
#include "daemon/base/limits.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "transports/finding.h"

namespace rdmad::archive {
namespace {

constexpr absl::Duration kScanPause = absl::Seconds(2);

absl::Status ScanModel(const disk::Path& root, const disk::Path& folder, Restorer::Found& found) {
  RDMAD_ASSIGN_OR_RETURN(const auto entries, ListEntries(folder));
  for (const Entry& entry : entries) {
    if (!entry.published) continue;
    const std::optional<ModelKey> key =
        entry.record.ok() ? ModelKey{entry.record->name_space(), entry.record->model()}
                          : ModelOf(root, folder);
    if (key && ModelFolder(root, *key) == folder) {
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

Restorer::Restorer(const Dependencies& deps, std::function<void(const Found&)> on_restored)
    : Activity(deps.archive.mailbox()), deps_(deps), on_restored_(std::move(on_restored)) {
  Scan();
}

void Restorer::Scan() {
  Offload(
      Work::kStore, [root = deps_.store] { return ScanAll(root); },
      Then<Found>([this](const absl::StatusOr<Found>& found) {
        if (found.ok()) return Restore(*found);
        const std::string why = absl::StrCat("cannot restore versions from the store: ",
                                             Finding::Of(found.status()).ToString());
        if (std::exchange(waiting_for_, why) != why) LogWarning("%s", why);
        pause_ = After(kScanPause, [this] { Scan(); });
      }));
}

void Restorer::Restore(const Found& found) {
  std::vector<Reply<catalog::ModelRecord>> replies = Gather(
      found.size(), Then<std::vector<catalog::ModelRecord>>([this, found](const auto& restored) {
        if (!restored.ok()) return Restore(found);  // The catalog's actor restarted.
        waiting_for_.clear();
        on_restored_(found);
      }));
  for (size_t i = 0; const auto& [model, entries] : found) {
    RestoreModel(deps_, model, entries, std::move(replies[i++]));
  }
}

void RestoreModel(const Dependencies& deps, const ModelKey& model, std::vector<Entry> entries,
                  Reply<catalog::ModelRecord> reply) {
  const catalog::Catalog::Change restore = [listed = std::move(entries)](wire::Model& record) {
    Restore(listed, record);
    return absl::OkStatus();
  };
  auto log = [model, restore](catalog::ModelRecord before) {
    wire::Model after = *before;
    restore(after).IgnoreError();
    for (const wire::Version& version : after.versions()) {
      if (catalog::FindVersion(*before, catalog::IdOf(version)) != nullptr) continue;
      LogInfo("restored %s from the store",
              catalog::DescribeForLog(model, version.run(), version.number()));
    }
    return before;
  };
  deps.catalog.Send(&catalog::Catalog::Update, model, restore, deps.runtime.Now() + kMaxTimeout,
                    std::move(reply).From<catalog::ModelRecord>(std::move(log)));
}

}  // namespace rdmad::archive
