#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/archive/dependencies.h"
#include "daemon/archive/retention.h"
#include "daemon/archive/store_claim.h"
#include "daemon/catalog/view.h"

namespace rdmad::archive {

// Applies retention.h to the store: removes what has been retired, and notes what cannot be read.
class ArchiveCollector final : public Activity {
 public:
  using Entries = std::vector<Entry>;
  using ListBusy = std::function<std::set<catalog::VersionId>()>;

  // `claim` must outlive this.
  ArchiveCollector(const Dependencies& deps, const StoreClaim& claim, ListBusy list_busy);

  // Call this for every listing of a model's folder, whoever made it.
  void OnListed(const ModelKey& model, const Entries& entries);

  // As of the last listings.
  const std::map<ModelKey, Entries>& unreadable() const { return unreadable_; }

  // Deletes the model's retired folders. `finished` is as in retention.h's Sweep. Answers once
  // nothing is left to delete, or after trying for a few seconds.
  void Sweep(const ModelKey& model, const std::set<catalog::VersionId>& finished,
             Reply<void> reply);

 private:
  struct Sweeping {
    std::set<catalog::VersionId> finished;
    std::vector<Reply<void>> waiters;
    bool asked_again = false;
    int failures = 0;
    Timer pause;
  };

  void List(const ModelKey& model);
  void Remove(const ModelKey& model, const Entries& entries,
              const absl::StatusOr<catalog::ModelView>& view);
  void OnSwept(const ModelKey& model, bool removed_any, const absl::Status& result);

  const Dependencies& deps_;
  const StoreClaim& claim_;
  const ListBusy list_busy_;
  std::map<ModelKey, Entries> unreadable_;
  std::map<ModelKey, Sweeping> sweeps_;
};

}  // namespace rdmad::archive
