#include "daemon/plan/documents.h"

#include <algorithm>
#include <utility>

#include "common/document_limit.h"
#include "daemon/base/limits.h"

namespace rdmad::plan {
namespace {

// Well within gRPC's default limit of 4 MiB for a message.
constexpr uint64_t kChunkBytes = 1 * kMiB;
constexpr uint64_t kCacheBytes = 128 * kMiB;

// Added to each document's size in the cache, which also bounds the number of small documents.
constexpr uint64_t kOverheadBytes = 128 * kKiB;

// An upload expires after this long without a chunk, so that a stalled client cannot keep its share
// of the in-transit limit (ALONE).
constexpr absl::Duration kUploadPatience = absl::Seconds(30);

// A document that arrives takes up to three times its size, as its buffer grows.
constexpr uint64_t kBufferBytesPerByte = 3;

absl::Status Unknown() { return NotFound("the daemon no longer has that document"); }

}  // namespace

class Documents::Draft {
 public:
  explicit Draft(std::shared_ptr<std::atomic<uint64_t>> in_transit)
      : in_transit_(std::move(in_transit)) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { *in_transit_ -= bytes_.size(); }

  uint64_t size() const { return bytes_.size(); }

  void Append(const std::string& chunk) {
    bytes_ += chunk;
    *in_transit_ += chunk.size();
  }

  DocumentRef Finish() {
    *in_transit_ -= bytes_.size();
    return std::make_shared<Document>(std::exchange(bytes_, {}));
  }

 private:
  const std::shared_ptr<std::atomic<uint64_t>> in_transit_;
  std::string bytes_;
};

Documents::Documents(const ActorRef<Documents>& address, rpc::PeerCaller peers, Workspace workspace)
    : Actor(address),
      peers_(std::move(peers)),
      workspace_(std::move(workspace)),
      bytes_in_transit_(std::make_shared<std::atomic<uint64_t>>(0)),
      cache_(kCacheBytes) {}

void Documents::Upload(const v1::UploadRequest& request, Reply<v1::UploadResponse> reply) {
  const auto found = uploads_.find(SessionId{request.session()});
  if (found == uploads_.end()) return reply(NoSuchSession());
  OpenUpload& upload = found->second;
  std::shared_ptr<Draft> draft = std::exchange(upload, {}).draft;
  if (request.offset() == 0) draft = std::make_shared<Draft>(bytes_in_transit_);
  if (draft == nullptr) return reply(Unknown());  // It expired, so the client starts again.
  if (request.offset() != draft->size()) {
    return reply(InvalidArgument("a chunk starts at byte %d, not %d; upload chunks in order",
                                 request.offset(), draft->size()));
  }
  if (const absl::Status added = Append(*draft, request.chunk()); !added.ok()) return reply(added);

  v1::UploadResponse response;
  if (request.last()) {
    response.set_document(Keep(draft->Finish())->id);
  } else {
    upload = {std::move(draft), After(kUploadPatience, [&upload] { upload.draft.reset(); })};
  }
  reply(std::move(response));
}

void Documents::Download(const v1::DownloadRequest& request, Reply<v1::DownloadResponse> reply) {
  absl::StatusOr<wire::Chunk> chunk = ChunkOf(request.document(), request.offset());
  if (!chunk.ok()) return reply(chunk.status());
  v1::DownloadResponse response;
  response.set_chunk(std::move(*chunk->mutable_data()));
  response.set_last(chunk->last());
  reply(std::move(response));
}

void Documents::DownloadByPeer(const wire::Process& /*from*/, const wire::Download& request,
                               Reply<wire::Response> reply) {
  absl::StatusOr<wire::Chunk> chunk = ChunkOf(request.document(), request.offset());
  if (!chunk.ok()) return reply(chunk.status());
  wire::Response response;
  *response.mutable_chunk() = *std::move(chunk);
  reply(std::move(response));
}

void Documents::Add(const DocumentRef& document, Reply<DocumentRef> reply) {
  reply(Keep(document));
}

void Documents::Get(const ContentId& id, const rpc::Peer& peer, Reply<DocumentRef> reply) {
  if (DocumentRef document = cache_.Find(id)) return reply(std::move(document));
  if (peer.is_local()) return reply(Unknown());
  FetchRest(id, peer, std::make_shared<Draft>(bytes_in_transit_), std::move(reply));
}

absl::Status Documents::Append(Draft& draft, const std::string& chunk) const {
  const uint64_t size = draft.size() + chunk.size();
  RDMAD_RETURN_IF_ERROR(CheckDocumentSize(size));
  // One document may take at most half of the room, and a single-chunk document is always admitted,
  // so a large upload cannot block the others (ALONE).
  const Workspace& workspace = workspace_;
  RDMAD_RETURN_IF_ERROR(
      workspace.CheckFits(2 * kBufferBytesPerByte * size, "receiving a layout or metadata"));
  const uint64_t room = std::min(kMaxBytesInTransit, workspace.size_bytes() / kBufferBytesPerByte);
  if (size > kChunkBytes && *bytes_in_transit_ + chunk.size() > room) {
    runtime().refusals().Count(Queue::kDocuments);
    return Unavailable(
        "layouts and metadata in transit to node %s have reached its limit of %s; try again",
        Quote(peers_.self().node()), FormatBytes(room));
  }
  draft.Append(chunk);
  return absl::OkStatus();
}

absl::StatusOr<wire::Chunk> Documents::ChunkOf(const ContentId& id, uint64_t offset) {
  const DocumentRef document = cache_.Find(id);
  if (document == nullptr) return Unknown();
  const std::string& bytes = document->bytes;
  if (offset > bytes.size()) {
    return InvalidArgument("offset %d is beyond the document's %d bytes", offset, bytes.size());
  }
  wire::Chunk chunk;
  chunk.set_data(bytes.substr(offset, kChunkBytes));
  chunk.set_last(bytes.size() - offset <= kChunkBytes);
  return chunk;
}

void Documents::FetchRest(const ContentId& id, const rpc::Peer& peer, std::shared_ptr<Draft> draft,
                          Reply<DocumentRef> reply) {
  if (reply.abandoned()) return;
  wire::Request request;
  request.mutable_download()->set_document(id);
  request.mutable_download()->set_offset(draft->size());
  auto on_chunk = [this, id, peer, draft = std::move(draft), reply = std::move(reply)](
                      const absl::StatusOr<wire::Response>& response) mutable {
    const absl::Status added =
        response.ok() ? Append(*draft, response->chunk().data()) : response.status();
    // Report a peer's errors as UNAVAILABLE. They must not look like faults of the document itself,
    // which another peer may have intact.
    if (absl::IsNotFound(added)) return reply(added);
    if (!added.ok()) return reply(Unavailable("%s", added.message()));
    if (!response->chunk().last() && response->chunk().data().size() == kChunkBytes) {
      return FetchRest(id, peer, std::move(draft), std::move(reply));
    }
    const DocumentRef document = draft->Finish();
    if (document->id != id) return reply(Unavailable("a layout was damaged on its way here"));
    reply(Keep(document));
  };
  peers_.Call(peer, std::move(request), Then<wire::Response>(std::move(on_chunk)));
}

DocumentRef Documents::Keep(const DocumentRef& document) {
  return cache_.Insert(document->id, document, document->bytes.size() + kOverheadBytes);
}

}  // namespace rdmad::plan
