#include "daemon/serve/piece_server.h"

#include <algorithm>
#include <vector>

#include "common/text.h"
#include "daemon/base/session.h"
#include "daemon/engine/tuning.h"
#include "daemon/metrics/events.h"
#include "daemon/serve/part_digests.h"

namespace rdmad::serve {
namespace {

constexpr size_t kMaxReaders = 65'536;  // The limit on leases, and also on streams.

// Limits on the pieces in open streams, for one reader's node and in all (BOUNDED). Each takes
// about 200 bytes to track. At full size, one node's pieces are 2 TiB.
constexpr size_t kMaxPiecesOfNode = 4 * engine::kMaxPiecesInStream;
constexpr size_t kMaxPieces = 4 * kMaxPiecesOfNode;

parts::LeaseTerms TermsFor(const wire::Process& reader) {
  return {.holder = "node " + Quote(reader.node())};
}

}  // namespace

PieceServer::PieceServer(const Dependencies& deps)
    : Actor(deps.piece_server),
      deps_(deps),
      shared_{{}, engine::Throttle(mailbox(), deps.rate_limit)} {}

void PieceServer::Digest(const wire::Process& from, wire::Digest request,
                         Reply<wire::Response> reply) {
  std::vector<uint64_t> parts;
  for (const wire::Digest::Part& part : request.parts()) parts.push_back(part.id());
  auto on_leased = [this, request = std::move(request), reply = std::move(reply)](
                       const absl::StatusOr<parts::LeaseRef>& lease) mutable {
    if (!lease.ok()) return reply(lease.status());
    Work kind = Work::kCompute;
    for (const parts::PartRef& part : (*lease)->parts) kind = part->buffer->WorkToRead(kind);
    Offload(
        kind,
        [held = *lease, request = std::move(request), &pool = runtime().compute_pool()] {
          return DigestParts(pool, held->parts, request);
        },
        std::move(reply));
  };
  deps_.versions.Send(&parts::Versions::Grant, parts, TermsFor(from),
                      Then<parts::LeaseRef>(std::move(on_leased)));
}

absl::Status PieceServer::AdmitReader() const {
  if (draining_) return Aborted("%s", Draining(deps_.node_name).message());
  return leases_.size() < kMaxReaders ? absl::OkStatus()
                                      : Unavailable("the holder has too many readers");
}

absl::Status PieceServer::AdmitStream(const std::string& node, size_t pieces) const {
  const auto known = pieces_by_node_.find(node);
  const size_t of_node = known == pieces_by_node_.end() ? 0 : known->second;
  if (streams_.size() < kMaxReaders && of_node + pieces <= kMaxPiecesOfNode &&
      pieces_ + pieces <= kMaxPieces) {
    return absl::OkStatus();
  }
  return Unavailable("the holder has too many readers, or is being asked for too many pieces");
}

// ---- Leases

void PieceServer::Lease(const wire::Process& from, wire::Lease request,
                        Reply<wire::Response> reply) {
  const Key key = {from.node(), request.id()};
  if (request.end()) {
    EndLease(key, request.complete());
    if (ended_leases_.size() < kMaxReaders) {
      ended_leases_[key] = After(engine::kLeaseLifetime, [this, key] { ended_leases_.erase(key); });
    }
    return reply(wire::Response());
  }
  if (leases_.contains(key)) return Renew(key, request, std::move(reply));
  if (request.parts().empty()) return reply(InvalidArgument("a lease is of no part"));
  if (const absl::Status admitted = AdmitReader(); !admitted.ok()) return reply(admitted);
  const std::vector<uint64_t> parts(request.parts().begin(), request.parts().end());
  auto on_leased = [this, from, key, request = std::move(request), reply = std::move(reply)](
                       const absl::StatusOr<parts::LeaseRef>& lease) mutable {
    if (!lease.ok()) return reply(lease.status());
    if (ended_leases_.contains(key)) return reply(NotFound("its reader has ended that lease"));
    leases_.try_emplace(key, OpenLease{from, *lease});
    Renew(key, request, std::move(reply));
  };
  deps_.versions.Send(&parts::Versions::Grant, parts, TermsFor(from),
                      Then<parts::LeaseRef>(std::move(on_leased)));
}

void PieceServer::Renew(const Key& key, const wire::Lease& request, Reply<wire::Response> reply) {
  OpenLease& lease = leases_.at(key);
  lease.expiry = After(engine::kLeaseLifetime, [this, key] { EndLease(key, /*complete=*/false); });
  SetIdle(key, request.idle());
  wire::Response response;
  if (request.has_line() && lease.line.value_or(request.line().id()) == request.line().id()) {
    lease.line = request.line().id();
    *response.mutable_place() =
        relay_tree_.Join(request.line(), lease.reader, key.second, lease.parts->parts.front());
  }
  reply(std::move(response));
}

void PieceServer::SetIdle(const Key& key, bool idle) {
  OpenLease& lease = leases_.at(key);
  if (std::exchange(lease.idle, idle) == idle) return;
  const auto give_up = Callback<absl::Status>([this, key](const absl::Status&) {
    if (leases_.contains(key) && leases_.at(key).idle) EndLease(key, /*complete=*/false);
  });
  deps_.versions.Send(&parts::Versions::SetIdle, lease.parts, idle ? give_up : nullptr);
}

void PieceServer::EndLease(const Key& key, bool complete) {
  const auto lease = leases_.extract(key);
  if (lease && lease.mapped().line) {
    relay_tree_.Leave(*lease.mapped().line, key.first, key.second, complete);
  }
}

// ---- Streams

void PieceServer::Read(const wire::Process& from, wire::Read request, Reply<wire::Response> reply) {
  const Key key = {from.node(), request.stream()};
  if (request.has_open()) {
    const absl::Status opened = Open(from, request.stream(), std::move(*request.mutable_open()));
    if (!opened.ok()) return reply(opened);
  }
  const auto found = streams_.find(key);
  if (found == streams_.end()) {
    wire::Response response;
    response.mutable_offers()->set_ended(true);
    return reply(std::move(response));
  }
  found->second.expiry = After(engine::kLeaseLifetime, [this, key] { Close(key); });
  found->second.stream->Serve(request, std::move(reply).From<wire::Offers>([](wire::Offers offers) {
    wire::Response response;
    *response.mutable_offers() = std::move(offers);
    return response;
  }));
  if (request.close()) Close(key);
}

absl::Status PieceServer::Open(const wire::Process& from, uint64_t id, wire::Read::Open open) {
  RDMAD_RETURN_IF_ERROR(CheckOpen(open));
  const Key key = {from.node(), id};
  if (streams_.contains(key)) return InvalidArgument("the reader opens a stream again");
  const size_t pieces = open.piece_ids().size() / 2;
  RDMAD_RETURN_IF_ERROR(AdmitStream(from.node(), pieces));

  // A reader that has a lease may open streams even after the version retires, and during a drain.
  const Key lease_key = {from.node(), open.lease()};
  parts::LeaseRef parts;
  if (const auto lease = leases_.find(lease_key);
      lease != leases_.end() &&
      std::ranges::equal(lease->second.parts->parts, open.parts(), {}, &parts::Part::id)) {
    parts = lease->second.parts;
    SetIdle(lease_key, false);
  } else {
    RDMAD_RETURN_IF_ERROR(AdmitReader());
  }
  pieces_by_node_[from.node()] += pieces;
  pieces_ += pieces;
  streams_[key] = {
      from, lease_key, Now(), pieces,
      std::make_unique<Stream>(deps_, shared_, from.node(), std::move(open), std::move(parts))};
  return absl::OkStatus();
}

void PieceServer::Close(const Key& key) {
  const auto closed = streams_.extract(key);
  pieces_ -= closed.mapped().pieces;
  const auto node = pieces_by_node_.find(closed.key().first);
  node->second -= closed.mapped().pieces;
  if (node->second == 0) pieces_by_node_.erase(node);
  if (const auto lease = leases_.find(closed.mapped().lease); lease != leases_.end()) {
    lease->second.sent_bytes += closed.mapped().stream->sent_bytes();
  }
}

// ---- The rest of the node

void PieceServer::OnMembersChanged(const catalog::MembersRef& members) {
  const auto list_gone = [&](const auto& by_key) {
    std::vector<Key> gone;
    for (const auto& [key, entry] : by_key) {
      if (members->IsGone(entry.reader)) gone.push_back(key);
    }
    return gone;
  };
  for (const Key& key : list_gone(streams_)) Close(key);
  for (const Key& key : list_gone(leases_)) EndLease(key, /*complete=*/false);
  relay_tree_.OnMembersChanged(*members);
}

void PieceServer::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_bytes_sent(shared_.sent_bytes);
  report.mutable_memory()->set_pool_bytes(shared_.slots.on_host->size_bytes());
  const auto add = [&](const wire::Process& reader, const ModelKey& model, uint64_t version,
                       absl::Time since) {
    auto& transfer = metrics::AddTransfer(report, "serve", model, version, TermsFor(reader).holder,
                                          Now() - since);
    transfer.set_phase(NameOf(metrics::Phase::kTransfer));
    return &transfer;
  };
  std::map<Key, metrics::StatusReport::Transfer*> by_lease;
  for (const auto& [key, lease] : leases_) {
    const parts::Part& part = *lease.parts->parts.front();
    by_lease[key] = add(lease.reader, part.model, part.version, lease.parts->since);
    by_lease[key]->set_done_bytes(lease.sent_bytes);
  }
  for (const auto& [key, open] : streams_) {
    const Stream& stream = *open.stream;
    auto* transfer = by_lease.contains(open.lease)
                         ? by_lease.at(open.lease)
                         : add(open.reader, stream.model(), stream.version(), open.since);
    transfer->set_done_bytes(transfer->done_bytes() + stream.sent_bytes());
  }
  reply(std::move(report));
}

}  // namespace rdmad::serve
