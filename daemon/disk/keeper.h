#pragma once

#include <functional>
#include <map>
#include <set>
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

  // With --persist, starts to restore.
  Keeper(const NodeContext& context, ListBusy list_busy);

  bool is_restoring() const { return restoring_; }
  void WhenRestored(Reply<void> reply);

  // One model's sweeps run one after another.
  void Sweep(const ModelKey& model, bool after_removal, Reply<void> reply);

 private:
  using Entries = std::vector<disk::Entry>;

  struct Queue {
    bool running = false;
    bool wanted = false;
    bool after_removal = false;
    std::vector<Reply<void>> waiters;
  };

  void Restore(const std::map<ModelKey, Entries>& found);
  void EndRestoring();
  void RunSweep(const ModelKey& model);
  void Remove(const Entries& entries, const ModelView& view, bool after_removal, Reply<void> done);

  const NodeContext& context_;
  const ListBusy list_busy_;
  bool restoring_ = false;
  std::vector<Reply<void>> restore_waiters_;
  Timer restore_timer_;
  std::map<ModelKey, Queue> sweeps_;
};

}  // namespace rdmad
