#pragma once

#include <map>
#include <memory>
#include <vector>

#include "daemon/archive/archive_collector.h"
#include "daemon/archive/dependencies.h"
#include "daemon/archive/part_write_jobs.h"
#include "daemon/archive/restorer.h"
#include "daemon/archive/version_write_job.h"

namespace rdmad::archive {

// A version's folder in the store. The folder is not deleted while a reference to it exists.
using FolderRef = std::shared_ptr<const disk::Path>;

// This node's use of the *store*, which is the shared folder that --store names. With no store,
// requests fail with an error that says so.
class Archive final : public Actor {
 public:
  explicit Archive(const Dependencies& deps);

  // Has the version written to the store if need be, and answers once it is there durably.
  // NOT_FOUND if it was retired first.
  void Obtain(const ModelKey& model, const wire::Version& version, Reply<FolderRef> reply);

  // For a version whose holders cannot be asked: finds its documents in the store, and gives them
  // to this node's cache. NOT_FOUND if it is not there.
  void LoadDocuments(const ModelKey& model, const wire::Version& version,
                     Reply<std::vector<plan::DocumentRef>> reply);

  // With --persist: answers once earlier daemons' versions are restored to the catalog, and fewer
  // than kMaxUnwrittenVersions wait to be written. Fails if the store is another cluster's.
  void AdmitPush(const ModelKey& model, Reply<void> reply);

  // With --persist: answers once the catalog lists the version as durable. If the version retires
  // before it is written, waits for a newer version instead.
  void Persist(const ModelKey& model, const wire::Version& version, Reply<void> reply);

  // The holder's side of Obtain, whether a peer or this node called that.
  void Save(const wire::Process& from, const wire::Save& request, Reply<wire::Response> reply);

  // Lists each model's folders. Fails if this node has no store, or if the store is another
  // cluster's.
  void List(std::vector<ModelKey> models, Reply<Restorer::Found> reply);

  // Answers once the versions that `rdmactl rm` removed from the catalog are gone from the store
  // too.
  void Purge(const ModelKey& model, Reply<void> reply);

  void OnModelChanged(const catalog::ModelView& view);
  void OnMembersChanged(const catalog::MembersRef& members);
  void Report(Reply<metrics::StatusReport> reply);

 private:
  // One version's write to the store, shared by all callers of Obtain on this node.
  struct OpenPublication {
    std::unique_ptr<VersionWriteJob> publication;
    std::vector<Reply<FolderRef>> waiters;
    std::weak_ptr<const disk::Path> folder;
    Timer review;
  };

  bool has_store() const { return !deps_.store.empty(); }
  disk::Path FolderOf(const ModelKey& model, const wire::Version& version) const;
  void OnPublished(catalog::VersionId id, const disk::Path& folder, const absl::Status& result);
  void DropIfUnwanted(catalog::VersionId id);
  void RecordDurable(const ModelKey& model, const wire::Version& version, Reply<void> reply);
  void OnClaimChanged();
  void OnRestored(const Restorer::Found& found);
  void AdmitPushes();
  absl::Status CheckUsable() const;
  std::string ExplainWait() const;

  const Dependencies deps_;
  catalog::MembersRef members_ = std::make_shared<catalog::Members>();
  std::map<ModelKey, catalog::ModelRecord> records_;
  std::map<catalog::VersionId, OpenPublication> publications_;
  std::vector<std::pair<ModelKey, Reply<void>>> waiting_pushes_;
  StoreClaim claim_;
  PartWriteJobs part_writes_;
  ArchiveCollector collector_;
  std::unique_ptr<Restorer> restorer_;  // With --persist. Replaced for each new catalog.
  uint64_t restored_catalog_ = 0;
};

}  // namespace rdmad::archive
