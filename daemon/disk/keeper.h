#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/disk/retention.h"
#include "daemon/node_context.h"

namespace rdmad {

// Applies retention.h to the store: restores what was persisted, and removes what has been retired.
class Keeper final : public Activity {
 public:
  using ListBusy = std::function<std::set<VersionId>()>;

  // With --persist, starts to restore, and keeps trying until it has. A push that went ahead
  // without that would start the model anew, and so retire all that the store holds.
  Keeper(const NodeContext& context, ListBusy list_busy, std::function<void()> on_restored);

  // Empty once it is not restoring.
  const std::string& waiting_for() const { return waiting_for_; }

  // Answers once nothing is left to remove, or after trying for a few seconds.
  void Sweep(const ModelKey& model, const std::set<VersionId>& finished, Reply<void> reply);

 private:
  using Entries = std::vector<disk::Entry>;

  struct Sweeping {
    std::set<VersionId> finished;
    std::vector<Reply<void>> waiters;
    bool asked_again = false;
    int failures = 0;
    Timer pause;
  };

  void Scan();
  void Restore(const std::map<ModelKey, Entries>& found);
  void List(const ModelKey& model);
  void Remove(const ModelKey& model, const Entries& entries, const absl::StatusOr<ModelView>& view);
  void OnSwept(const ModelKey& model, bool removed_any, const absl::Status& result);

  const NodeContext& context_;
  const ListBusy list_busy_;
  const std::function<void()> on_restored_;
  std::string waiting_for_;
  Timer scan_pause_;
  std::map<ModelKey, Sweeping> sweeps_;
};

}  // namespace rdmad
