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

// A version's folder in the store. It is not retired while one of these lives.
using FolderRef = std::shared_ptr<const disk::Path>;

// This node's dealings with the store: the shared folder that --store names. With none, it only
// says so.
class Archive final : public Actor {
 public:
  explicit Archive(const Dependencies& deps);

  // Answers once the version is in the store, durably. NOT_FOUND if it was retired first.
  void Obtain(const ModelKey& model, const wire::Version& version, Reply<FolderRef> reply);

  // For a version whose holders cannot be asked: finds its documents in the store, and gives them
  // to this node's cache. NOT_FOUND if it is not there.
  void LoadDocuments(const ModelKey& model, const wire::Version& version,
                     Reply<std::vector<plan::DocumentRef>> reply);

  // With --persist: answers once the catalog has what earlier daemons persisted, and the disk is
  // not too far behind. An error if the store is another cluster's.
  void AdmitPush(const ModelKey& model, Reply<void> reply);

  // With --persist: answers once the version is durable, or else its successor, and the catalog
  // says so.
  void Persist(const ModelKey& model, const wire::Version& version, Reply<void> reply);

  // For a peer's Obtain, or this node's.
  void Save(const wire::Process& from, const wire::Save& request, Reply<wire::Response> reply);

  // The folders of each model. An error if this node has no store, or that is another cluster's.
  void List(std::vector<ModelKey> models, Reply<Restorer::Found> reply);

  // Answers once what `rm` took from the catalog is gone from the store too.
  void Purge(const ModelKey& model, Reply<void> reply);

  void OnModelChanged(const catalog::ModelView& view);
  void OnMembersChanged(const catalog::MembersRef& members);
  void Report(Reply<metrics::StatusReport> reply);

 private:
  // Shared by all of this node's askers.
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
  std::unique_ptr<Restorer> restorer_;  // With --persist. Each new catalog gets a new one.
  uint64_t restored_catalog_ = 0;
};

}  // namespace rdmad::archive
