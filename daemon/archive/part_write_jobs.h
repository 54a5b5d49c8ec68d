#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>

#include "daemon/archive/dependencies.h"
#include "daemon/archive/part_write_job.h"

namespace rdmad::archive {

// The holder's side of the store. Keeps a PartWriteJob, called a *deposit*, for each version that
// is being written or that some node has an interest in.
class PartWriteJobs final : public Activity {
 public:
  struct Listeners {
    // Called when this node has published a version of the model, or has finished with the retired
    // versions in the set.
    std::function<void(const ModelKey&, const std::set<catalog::VersionId>&)> on_sweep_due;
    std::function<void()> on_written;
  };

  // The caller keeps `members` up to date.
  PartWriteJobs(const Dependencies& deps, const catalog::MembersRef& members, Listeners listeners);

  // Starts writing this node's parts of the version, unless that has already begun.
  void Begin(const ModelKey& model, const wire::Version& version, bool persistent);

  void Save(const wire::Save& request, Reply<wire::Saved> reply);
  void OnModelChanged(const ModelKey& model, const catalog::ModelRecord& record);

  size_t CountUnwritten(const ModelKey& model) const;
  std::set<catalog::VersionId> ListBusy() const;

 private:
  struct Open {
    std::unique_ptr<PartWriteJob> deposit;
    std::map<uint64_t, Timer> interests;  // Each with its expiry.
  };
  struct Model {
    catalog::ModelRecord record = std::make_shared<wire::Model>();
    std::list<Open> deposits;  // Oldest first, which is the order in which they write.
    std::set<catalog::VersionId>
        to_sweep;  // Versions that this node publishes, and must sweep once they retire.
  };

  Open* Find(const ModelKey& model, catalog::VersionId id);
  void Ask(Open& open, uint64_t interest, Reply<wire::Saved> reply);
  void Release(const ModelKey& model, catalog::VersionId id, uint64_t interest);
  void OnDepositEvent(const ModelKey& model, catalog::VersionId id);
  void Review(const ModelKey& key);

  const Dependencies& deps_;
  const catalog::MembersRef& members_;
  const Listeners listeners_;
  std::map<ModelKey, Model> models_;
};

}  // namespace rdmad::archive
