#include "daemon/store/documents.h"

#include <utility>

#include "daemon/limits.h"

namespace rdmad {
namespace {

constexpr uint64_t kChunkBytes = 1 * kMiB;
constexpr uint64_t kCacheBytes = 128 * kMiB;

// Counting small documents as this large also bounds their number.
constexpr uint64_t kOverheadBytes = 128 * kKiB;

absl::Status Append(std::string& document, const std::string& chunk) {
  if (chunk.size() > kMaxDocumentBytes - document.size()) {
    return InvalidArgument("a layout or metadata may have at most %s; split the model",
                           FormatBytes(kMaxDocumentBytes));
  }
  document += chunk;
  return absl::OkStatus();
}

absl::Status Unknown() { return NotFound("the daemon no longer has that document"); }

}  // namespace

Documents::Documents(const NodeContext& context)
    : Actor(context.documents), context_(context), cache_(kCacheBytes) {}

void Documents::Upload(const v1::UploadRequest& request, Reply<v1::UploadResponse> reply) {
  const auto upload = uploads_.find(SessionId{request.session()});
  if (upload == uploads_.end()) return reply(NoSuchSession());
  std::string received = std::exchange(upload->second, {});
  if (request.offset() == 0) received.clear();
  if (request.offset() != received.size()) {
    return reply(InvalidArgument("a chunk starts at byte %d, not %d; upload chunks in order",
                                 request.offset(), received.size()));
  }
  if (const absl::Status added = Append(received, request.chunk()); !added.ok())
    return reply(added);

  v1::UploadResponse response;
  if (request.last()) {
    response.set_document(Keep(std::make_shared<Document>(std::move(received)))->id);
  } else {
    upload->second = std::move(received);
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

void Documents::Get(const ContentId& id, const Peer& peer, Reply<DocumentRef> reply) {
  if (DocumentRef document = cache_.Find(id)) return reply(std::move(document));
  if (peer.is_local()) return reply(Unknown());
  FetchRest(id, peer, {}, std::move(reply));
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

void Documents::FetchRest(const ContentId& id, const Peer& peer, std::string received,
                          Reply<DocumentRef> reply) {
  wire::Request request;
  request.mutable_download()->set_document(id);
  request.mutable_download()->set_offset(received.size());
  auto on_chunk = [this, id, peer, received = std::move(received), reply = std::move(reply)](
                      const absl::StatusOr<wire::Response>& response) mutable {
    if (!response.ok()) return reply(response.status());
    const wire::Chunk& chunk = response->chunk();
    if (const absl::Status added = Append(received, chunk.data()); !added.ok()) return reply(added);
    if (!chunk.last() && chunk.data().size() == kChunkBytes) {
      return FetchRest(id, peer, std::move(received), std::move(reply));
    }
    const auto document = std::make_shared<Document>(std::move(received));
    if (document->id != id) return reply(Unavailable("a layout was damaged on its way here"));
    reply(Keep(document));
  };
  CallPeer(context_, peer, std::move(request), Then<wire::Response>(std::move(on_chunk)));
}

DocumentRef Documents::Keep(const DocumentRef& document) {
  return cache_.Insert(document->id, document, document->bytes.size() + kOverheadBytes);
}

}  // namespace rdmad
