#include "daemon/api/peer_api.h"

#include <utility>

#include "common/names.h"
#include "common/text.h"
#include "common/version.h"
#include "daemon/archive/archive.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/catalog_host.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/reachability.h"
#include "daemon/metrics/monitor.h"
#include "daemon/parts/versions.h"
#include "daemon/plan/documents.h"
#include "daemon/pull/pull_service.h"
#include "daemon/push/pushes.h"
#include "daemon/rpc/encryption.h"
#include "daemon/serve/piece_server.h"

namespace rdmad::api {
namespace {

static_assert(kChecksumVersion == 1, "a new checksum needs a new kPeerProtocol");

absl::Status CheckCaller(const NodeHandle& node, const wire::Request& request) {
  if (request.protocol() != rpc::kPeerProtocol) {
    return FailedPrecondition(
        "node %s runs release %s (protocol %d) and node %s runs release %s (protocol %d), which "
        "share no protocol; run one release on every node",
        Quote(node.config.name), Quote(ReleaseVersion()), rpc::kPeerProtocol,
        Quote(request.from().node()), Quote(request.release()), request.protocol());
  }
  if (request.cluster() != node.config.cluster) {
    return FailedPrecondition("node %s is not in cluster %s; give every node the same --cluster",
                              Quote(node.config.name), Quote(request.cluster()));
  }
  RDMAD_RETURN_IF_ERROR(rpc::CheckEncryption(node.config.name, node.config.encryption, request));
  return CheckName("node name", request.from().node());
}

// For a request that names no node.
absl::Status CheckUnaddressed(const NodeHandle& node, const wire::Request& request) {
  if (request.has_open_session() || request.has_write() || request.has_watch() ||
      request.has_follow() || request.has_scan() || request.has_lifeline()) {
    return absl::OkStatus();  // The catalog's host joins itself.
  }
  if (!request.has_hello() && !request.has_call_back()) {
    return InvalidArgument("the request does not say which node it is for");
  }
  if (!node.IsSelf(request.from())) return absl::OkStatus();
  return FailedPrecondition("node %s reached itself at %s; give another node's address",
                            Quote(node.config.name), Quote(request.dialled()));
}

absl::Status CheckAddressee(const NodeHandle& node, const wire::Request& request) {
  const wire::Process& to = request.to();
  if (to.node().empty()) return CheckUnaddressed(node, request);
  const bool same_name = to.node() == node.config.name;
  if (node.IsSelf(to) || (same_name && to.incarnation() == 0)) return absl::OkStatus();
  if (node.IsSelf(request.from())) {
    return Unavailable("node %s reached itself at %s, not node %s", Quote(node.config.name),
                       Quote(request.dialled()), Quote(to.node()));
  }
  if (same_name) {
    return NotFound("node %s has restarted: the daemon at %s is another life of it",
                    Quote(to.node()), Quote(request.dialled()));
  }
  return Unavailable("the daemon at %s is node %s, not node %s", Quote(request.dialled()),
                     Quote(node.config.name), Quote(to.node()));
}

}  // namespace

void ServePeer(const NodeHandle& node, wire::Request request, Reply<wire::Response> reply) {
  if (const absl::Status caller = CheckCaller(node, request); !caller.ok()) return reply(caller);
  if (const absl::Status ours = CheckAddressee(node, request); !ours.ok()) return reply(ours);
  const auto post = [&](const auto& actor, auto method, auto* body) {
    actor.Send(method, request.from(), std::move(*body), std::move(reply));
  };
  switch (request.body_case()) {
    case wire::Request::kOpenSession:
      return post(node.catalog_host, &catalog::CatalogHost::Open, request.mutable_open_session());
    case wire::Request::kWrite:
      return post(node.catalog_host, &catalog::CatalogHost::Write, request.mutable_write());
    case wire::Request::kWatch:
      return post(node.catalog_host, &catalog::CatalogHost::Watch, request.mutable_watch());
    case wire::Request::kFollow:
      return post(node.catalog_host, &catalog::CatalogHost::Follow, request.mutable_follow());
    case wire::Request::kScan:
      return post(node.catalog_host, &catalog::CatalogHost::Scan, request.mutable_scan());
    case wire::Request::kLifeline:
      return post(node.catalog_host, &catalog::CatalogHost::Hold, request.mutable_lifeline());
    case wire::Request::kConsult:
      return post(node.catalog, &catalog::Catalog::AnswerPeer, request.mutable_consult());
    case wire::Request::kHello:
      return post(node.fabric, &fabric::Fabric::Hello, request.mutable_hello());
    case wire::Request::kConnect:
      return post(node.fabric, &fabric::Fabric::Connect, request.mutable_connect());
    case wire::Request::kDisconnect:
      return post(node.fabric, &fabric::Fabric::Disconnect, request.mutable_disconnect());
    case wire::Request::kDownload:
      return post(node.documents, &plan::Documents::DownloadByPeer, request.mutable_download());
    case wire::Request::kPoolMaxima:
      return post(node.pushes, &push::Pushes::PoolMaxima, request.mutable_pool_maxima());
    case wire::Request::kDigest:
      return post(node.piece_server, &serve::PieceServer::Digest, request.mutable_digest());
    case wire::Request::kLease:
      return post(node.piece_server, &serve::PieceServer::Lease, request.mutable_lease());
    case wire::Request::kRead:
      return post(node.piece_server, &serve::PieceServer::Read, request.mutable_read());
    case wire::Request::kRecall:
      return post(node.versions, &parts::Versions::Recall, request.mutable_recall());
    case wire::Request::kSave:
      return post(node.archive, &archive::Archive::Save, request.mutable_save());
    case wire::Request::kListPieces:
      return post(node.pull_service, &pull::PullService::ListPieces, request.mutable_list_pieces());
    case wire::Request::kListSpans:
      return post(node.monitor, &metrics::Monitor::ListSpans, request.mutable_list_spans());
    case wire::Request::kPing:
      return node.reachability.Send(&fabric::Reachability::Ping, std::move(reply));
    case wire::Request::kCallBack:
      return node.reachability.Send(&fabric::Reachability::CallBack, std::move(request),
                                    std::move(reply));
    case wire::Request::BODY_NOT_SET:
      break;
  }
  reply(InvalidArgument("node %s runs release %s, which does not know this request of release %s",
                        Quote(node.config.name), Quote(ReleaseVersion()),
                        Quote(request.release())));
}

}  // namespace rdmad::api
