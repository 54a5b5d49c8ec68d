#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/base/session.h"
#include "daemon/plan/document.h"
#include "daemon/plan/lru_cache.h"
#include "daemon/plan/workspace.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::plan {

// Stores documents, and moves them in chunks to and from clients and peers, so that their size is
// not limited by gRPC's. It can find any document that is in use on this node, or was used
// recently.
class Documents final : public Actor {
 public:
  Documents(const ActorRef<Documents>& address, rpc::PeerCaller peers, Workspace workspace);

  void OnSessionOpened(const SessionInfo& session) { uploads_[session.id]; }
  void OnSessionClosed(SessionId session) { uploads_.erase(session); }

  void Upload(const v1::UploadRequest& request, Reply<v1::UploadResponse> reply);
  void Download(const v1::DownloadRequest& request, Reply<v1::DownloadResponse> reply);
  void DownloadByPeer(const wire::Process& from, const wire::Download& request,
                      Reply<wire::Response> reply);

  // Answers with the copy that the caller should keep, since an equal document may already be here.
  void Add(const DocumentRef& document, Reply<DocumentRef> reply);

  // Looks here, then asks `peer` unless that is this daemon. NOT_FOUND if neither has it.
  void Get(const ContentId& id, const rpc::Peer& peer, Reply<DocumentRef> reply);

 private:
  // A document that is arriving. Its bytes count as in transit until it is finished or destroyed.
  class Draft;

  struct OpenUpload {
    std::shared_ptr<Draft> draft;  // Null between documents.
    Timer expiry;
  };

  absl::Status Append(Draft& draft, const std::string& chunk) const;
  absl::StatusOr<wire::Chunk> ChunkOf(const ContentId& id, uint64_t offset);
  void FetchRest(const ContentId& id, const rpc::Peer& peer, std::shared_ptr<Draft> draft,
                 Reply<DocumentRef> reply);
  DocumentRef Keep(const DocumentRef& document);

  const rpc::PeerCaller peers_;
  const Workspace workspace_;
  // Any thread may drop a draft, with the callback that holds it.
  const std::shared_ptr<std::atomic<uint64_t>> bytes_in_transit_;
  LruCache<Document> cache_;
  std::map<SessionId, OpenUpload> uploads_;
};

}  // namespace rdmad::plan
