#pragma once

#include <map>
#include <memory>
#include <vector>

#include "daemon/disk/deposits.h"
#include "daemon/disk/keeper.h"
#include "daemon/disk/publication.h"
#include "daemon/disk/restorer.h"

namespace rdmad {

// A version's folder in the store. It is not retired while one of these lives.
using FolderRef = std::shared_ptr<const disk::Path>;

// This node's dealings with the store: the shared folder that --store names. With none, it only
// says so.
class Archive final : public Actor {
 public:
  explicit Archive(const NodeContext& context);

  // Answers once the version is in the store, durably. NOT_FOUND if it was retired first.
  void Obtain(const ModelKey& model, const wire::Version& version, Reply<FolderRef> reply);

  // For a version whose holders cannot be asked: finds its documents in the store, and gives them
  // to this node's cache. NOT_FOUND if it is not there.
  void LoadDocuments(const ModelKey& model, const wire::Version& version,
                     Reply<std::vector<DocumentRef>> reply);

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

  void OnModelChanged(const ModelView& view);
  void OnMembersChanged(const MembersRef& members);
  void Report(Reply<StatusReport> reply);

 private:
  // Shared by all of this node's askers.
  struct OpenPublication {
    std::unique_ptr<Publication> publication;
    std::vector<Reply<FolderRef>> waiters;
    std::weak_ptr<const disk::Path> folder;
    Timer review;
  };

  bool has_store() const { return !context_.config.store.empty(); }
  disk::Path FolderOf(const ModelKey& model, const wire::Version& version) const;
  void OnPublished(VersionId id, const disk::Path& folder, const absl::Status& result);
  void DropIfUnwanted(VersionId id);
  void RecordDurable(const ModelKey& model, const wire::Version& version, Reply<void> reply);
  void OnClaimChanged();
  void OnRestored(const Restorer::Found& found);
  void AdmitPushes();
  absl::Status CheckUsable() const;
  std::string ExplainWait() const;

  const NodeContext& context_;
  MembersRef members_ = std::make_shared<Members>();
  std::map<ModelKey, ModelRecord> records_;
  std::map<VersionId, OpenPublication> publications_;
  std::vector<std::pair<ModelKey, Reply<void>>> waiting_pushes_;
  StoreClaim claim_;
  Deposits deposits_;
  Keeper keeper_;
  std::unique_ptr<Restorer> restorer_;  // With --persist. Each new catalog gets a new one.
  uint64_t restored_catalog_ = 0;
};

}  // namespace rdmad
