#include "daemon/network/peer_calls.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/names.h"
#include "common/text.h"
#include "common/version.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/catalog_host.h"
#include "daemon/disk/archive.h"
#include "daemon/fabric/fabric.h"
#include "daemon/monitor/monitor.h"
#include "daemon/network/encryption.h"
#include "daemon/network/reachability.h"
#include "daemon/store/documents.h"
#include "daemon/transfer/scheduler.h"
#include "daemon/transfer/supplier.h"

namespace rdmad {
namespace {

static_assert(kChecksumVersion == 1, "a new checksum needs a new kPeerProtocol");

std::string DescribeRelease(absl::string_view release, uint32_t oldest, uint32_t newest) {
  return absl::StrCat("release ", Quote(release), " (protocol ", oldest,
                      oldest == newest ? "" : absl::StrCat(" to ", newest), ")");
}

// The newest protocol that both speak.
absl::StatusOr<uint32_t> Negotiate(const NodeContext& context, const wire::Request& request) {
  const uint32_t oldest =
      request.oldest_protocol() == 0 ? request.protocol() : request.oldest_protocol();
  const uint32_t common = std::min(request.protocol(), kPeerProtocol);
  if (common >= std::max(oldest, kOldestPeerProtocol)) return common;
  return FailedPrecondition(
      "node %s runs %s and node %s runs %s, which share no protocol; upgrade the older",
      Quote(context.config.name),
      DescribeRelease(ReleaseVersion(), kOldestPeerProtocol, kPeerProtocol),
      Quote(request.from().node()), DescribeRelease(request.release(), oldest, request.protocol()));
}

absl::Status CheckCaller(const NodeContext& context, const wire::Request& request) {
  if (request.cluster() != context.config.cluster) {
    return FailedPrecondition("node %s is not in cluster %s; give every node the same --cluster",
                              Quote(context.config.name), Quote(request.cluster()));
  }
  RDMAD_RETURN_IF_ERROR(CheckEncryption(context.config, request));
  return CheckName("node name", request.from().node());
}

// For a request that names no node.
absl::Status CheckUnaddressed(const NodeContext& context, const wire::Request& request) {
  if (request.has_open_session() || request.has_write() || request.has_watch()) {
    return absl::OkStatus();  // The catalog's host joins itself.
  }
  if (!request.has_hello() && !request.has_call_back()) {
    return InvalidArgument("the request does not say which node it is for");
  }
  if (!context.IsSelf(request.from())) return absl::OkStatus();
  return FailedPrecondition("node %s reached itself at %s; give another node's address",
                            Quote(context.config.name), Quote(request.dialled()));
}

absl::Status CheckAddressee(const NodeContext& context, const wire::Request& request) {
  const wire::Process& to = request.to();
  if (to.node().empty()) return CheckUnaddressed(context, request);
  const bool same_name = to.node() == context.config.name;
  if (context.IsSelf(to) || (same_name && to.incarnation() == 0)) return absl::OkStatus();
  if (context.IsSelf(request.from())) {
    return Unavailable("node %s reached itself at %s, not node %s", Quote(context.config.name),
                       Quote(request.dialled()), Quote(to.node()));
  }
  if (same_name) {
    return NotFound("node %s has restarted: the daemon at %s is another life of it",
                    Quote(to.node()), Quote(request.dialled()));
  }
  return Unavailable("the daemon at %s is node %s, not node %s", Quote(request.dialled()),
                     Quote(context.config.name), Quote(to.node()));
}

}  // namespace

void CallPeer(const NodeContext& context, const Peer& peer, wire::Request request,
              Reply<wire::Response> reply, absl::Duration timeout) {
  request.set_protocol(kPeerProtocol);
  request.set_oldest_protocol(kOldestPeerProtocol);
  request.set_release(ReleaseVersion());
  request.set_cluster(context.config.cluster);
  request.set_encryption(context.config.encryption);
  *request.mutable_from() = context.self;
  if (peer.is_local()) {
    *request.mutable_to() = context.self;
    return ServePeer(context, std::move(request), std::move(reply));
  }
  request.mutable_to()->set_node(peer.node);
  request.mutable_to()->set_incarnation(peer.incarnation);
  request.set_dialled(peer.address);
  context.network.Call(peer.address, std::move(request), timeout, std::move(reply));
}

void PingPeer(const NodeContext& context, const Peer& peer, Reply<wire::Response> reply,
              bool afresh) {
  wire::Request request;
  request.mutable_ping()->set_afresh(afresh);
  CallPeer(context, peer, std::move(request), std::move(reply), kPingTimeout);
}

void ServePeer(const NodeContext& context, wire::Request request, Reply<wire::Response> reply) {
  const absl::StatusOr<uint32_t> protocol = Negotiate(context, request);
  if (!protocol.ok()) return reply(protocol.status());
  reply = std::move(reply).From<wire::Response>([protocol = *protocol](wire::Response response) {
    response.set_protocol(protocol);
    return response;
  });
  if (const absl::Status caller = CheckCaller(context, request); !caller.ok()) return reply(caller);
  if (const absl::Status ours = CheckAddressee(context, request); !ours.ok()) return reply(ours);
  const auto post = [&](const auto& actor, auto method, auto* body) {
    actor.Send(method, request.from(), std::move(*body), std::move(reply));
  };
  switch (request.body_case()) {
    case wire::Request::kOpenSession:
      return post(context.catalog_host, &CatalogHost::Open, request.mutable_open_session());
    case wire::Request::kWrite:
      return post(context.catalog_host, &CatalogHost::Write, request.mutable_write());
    case wire::Request::kWatch:
      return post(context.catalog_host, &CatalogHost::Watch, request.mutable_watch());
    case wire::Request::kConsult:
      return post(context.catalog, &Catalog::AnswerPeer, request.mutable_consult());
    case wire::Request::kHello:
      return post(context.fabric, &Fabric::Hello, request.mutable_hello());
    case wire::Request::kConnect:
      return post(context.fabric, &Fabric::Connect, request.mutable_connect());
    case wire::Request::kDownload:
      return post(context.documents, &Documents::DownloadByPeer, request.mutable_download());
    case wire::Request::kDigest:
      return post(context.supplier, &Supplier::Digest, request.mutable_digest());
    case wire::Request::kSupply:
      return post(context.supplier, &Supplier::Supply, request.mutable_supply());
    case wire::Request::kSave:
      return post(context.archive, &Archive::Save, request.mutable_save());
    case wire::Request::kListPieces:
      return post(context.scheduler, &Scheduler::ListPieces, request.mutable_list_pieces());
    case wire::Request::kListSpans:
      return post(context.monitor, &Monitor::ListSpans, request.mutable_list_spans());
    case wire::Request::kPing:
      return context.reachability.Send(&Reachability::Ping, std::move(reply));
    case wire::Request::kCallBack:
      return context.reachability.Send(&Reachability::CallBack, std::move(request),
                                       std::move(reply));
    case wire::Request::BODY_NOT_SET:
      break;
  }
  reply(InvalidArgument("node %s runs release %s, which does not know this request of release %s",
                        Quote(context.config.name), Quote(ReleaseVersion()),
                        Quote(request.release())));
}

}  // namespace rdmad
