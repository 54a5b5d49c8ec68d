#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

#include "daemon/disk/deposit.h"
#include "daemon/disk/keeper.h"
#include "daemon/disk/publication.h"

namespace rdmad {

// This node's dealings with the store: the shared folder that --store names. With none, it only
// says so.
class Archive final : public Actor {
 public:
  explicit Archive(const NodeContext& context);

  // Answers with the version's folder once it is there, durably. NOT_FOUND if it was retired first.
  void Obtain(const ModelKey& model, const wire::Version& version, Reply<disk::Path> reply);

  // For a version whose holders cannot be asked: finds its documents in the store, and gives them
  // to this node's cache. NOT_FOUND if it is not there.
  void LoadDocuments(const ModelKey& model, const wire::Version& version,
                     Reply<std::vector<DocumentRef>> reply);

  // For a peer's Obtain, or this node's.
  void Save(const wire::Process& from, const wire::Save& request, Reply<wire::Response> reply);

  // Answers once the catalog has what earlier daemons persisted.
  void WhenRestored(Reply<void> reply) { keeper_.WhenRestored(std::move(reply)); }

  // Answers once what `rm` took from the catalog is gone from the store too.
  void Purge(const ModelKey& model, Reply<void> reply);

  // Fills in the folder of each version that has one. `folders` has where each would be.
  void Locate(v1::ListVersionsResponse versions, std::vector<disk::Path> folders,
              Reply<v1::ListVersionsResponse> reply);

  void OnModelChanged(const ModelView& view);
  void OnMembersChanged(const MembersRef& members) { members_ = members; }
  void Report(Reply<StatusReport> reply);

 private:
  struct OpenDeposit {
    std::unique_ptr<Deposit> deposit;
    bool busy = true;  // Somebody has asked about it lately.
    Timer idle;
  };
  struct OpenPublication {
    std::unique_ptr<Publication> publication;
    std::vector<Reply<disk::Path>> waiters;
  };

  bool has_store() const { return !context_.config.store.empty(); }
  disk::Path FolderOf(const ModelKey& model, const wire::Version& version) const;
  OpenDeposit* FindDeposit(VersionId id);
  OpenDeposit& StartDeposit(const ModelKey& model, const wire::Version& version, bool persistent);
  void Ask(OpenDeposit& open, Reply<wire::Response> reply);
  void OnDepositEvent(VersionId id);
  void OnDepositIdle(VersionId id);
  void Tidy(const ModelKey& model);
  std::set<VersionId> ListBusy() const;

  const NodeContext& context_;
  MembersRef members_ = std::make_shared<Members>();
  std::map<ModelKey, ModelRecord> records_;
  std::list<OpenDeposit> deposits_;  // Oldest first, which is the order in which they write.
  std::map<VersionId, OpenPublication> publications_;
  Keeper keeper_;
};

}  // namespace rdmad
