#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>

#include "daemon/disk/deposit.h"

namespace rdmad {

// The holder's side of the store: its deposits, for as long as they are being written or some node
// has an interest in them.
class Deposits final : public Activity {
 public:
  struct Listeners {
    // This node has published a version of the model, or is finished with those retired ones.
    std::function<void(const ModelKey&, const std::set<VersionId>&)> on_sweep_due;
    std::function<void()> on_written;
  };

  // `members` is kept up to date by the caller.
  Deposits(const NodeContext& context, const MembersRef& members, Listeners listeners);

  // Does nothing if it has begun already.
  void Begin(const ModelKey& model, const wire::Version& version, bool persistent);

  void Save(const wire::Save& request, Reply<wire::Saved> reply);
  void OnModelChanged(const ModelKey& model, const ModelRecord& record);

  size_t CountUnwritten(const ModelKey& model) const;
  std::set<VersionId> ListBusy() const;

 private:
  struct Open {
    std::unique_ptr<Deposit> deposit;
    std::map<uint64_t, Timer> interests;  // Each with its expiry.
  };
  struct Model {
    ModelRecord record = std::make_shared<wire::Model>();
    std::list<Open> deposits;      // Oldest first, which is the order in which they write.
    std::set<VersionId> to_sweep;  // This node publishes these, and sweeps when they have retired.
  };

  Open* Find(const ModelKey& model, VersionId id);
  void Ask(Open& open, uint64_t interest, Reply<wire::Saved> reply);
  void Release(const ModelKey& model, VersionId id, uint64_t interest);
  void OnDepositEvent(const ModelKey& model, VersionId id);
  void Review(const ModelKey& key);

  const NodeContext& context_;
  const MembersRef& members_;
  const Listeners listeners_;
  std::map<ModelKey, Model> models_;
};

}  // namespace rdmad
