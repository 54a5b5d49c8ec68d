#include "daemon/network/peer_calls.h"

#include <utility>

#include "common/names.h"
#include "common/text.h"
#include "daemon/catalog/catalog_host.h"
#include "daemon/disk/archive.h"
#include "daemon/fabric/fabric.h"
#include "daemon/store/documents.h"
#include "daemon/transfer/supplier.h"

namespace rdmad {
namespace {

static_assert(kChecksumVersion == 1, "a new checksum needs a new kPeerProtocol");

absl::Status CheckCaller(const NodeContext& context, const wire::Request& request) {
  if (request.protocol() != kPeerProtocol) {
    return FailedPrecondition(
        "node %s speaks protocol %d and the caller speaks %d; run one release on every node",
        Quote(context.config.name), kPeerProtocol, request.protocol());
  }
  if (request.cluster() != context.config.cluster) {
    return FailedPrecondition("node %s is not in cluster %s; give every node the same --cluster",
                              Quote(context.config.name), Quote(request.cluster()));
  }
  return CheckName("node name", request.from().node());
}

}  // namespace

void CallPeer(const NodeContext& context, const std::string& address, wire::Request request,
              Reply<wire::Response> reply, absl::Duration timeout) {
  request.set_protocol(kPeerProtocol);
  request.set_cluster(context.config.cluster);
  *request.mutable_from() = context.self;
  if (address.empty()) {
    ServePeer(context, std::move(request), std::move(reply));
  } else {
    context.network.Call(address, std::move(request), timeout, std::move(reply));
  }
}

void ServePeer(const NodeContext& context, wire::Request request, Reply<wire::Response> reply) {
  if (const absl::Status caller = CheckCaller(context, request); !caller.ok()) return reply(caller);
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
    case wire::Request::BODY_NOT_SET:
      break;
  }
  reply(InvalidArgument("the request has no body that this release knows"));
}

}  // namespace rdmad
