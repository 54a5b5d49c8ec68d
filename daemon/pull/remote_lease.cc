#include "daemon/pull/remote_lease.h"

#include <algorithm>
#include <utility>

#include "daemon/engine/batches.h"

namespace rdmad::pull {
namespace {

// Ends the lease when the last reference goes, on whichever thread.
std::shared_ptr<bool> Guard(const Dependencies& deps, const rpc::Peer& peer, uint64_t lease) {
  return {new bool(false), [peers = deps.peers, pull_service = deps.pull_service.mailbox(), peer,
                            lease](const bool* flag) {
            pull_service->Post([peers, peer, lease, complete = *flag] {
              wire::Request request;
              request.mutable_supply()->set_lease(lease);
              request.mutable_supply()->set_end_lease(true);
              request.mutable_supply()->set_complete(complete);
              peers.Call(peer, std::move(request), {});
            });
            delete flag;
          }};
}

void WriteBase(const std::optional<StagedPiece::Base>& base, wire::Supply::Base& message) {
  if (!base) return;
  message.set_checksum(base->checksum);
  message.set_version_id(static_cast<uint64_t>(base->version));
  message.set_part(base->part);
}

}  // namespace

RemoteLease::RemoteLease(const Dependencies& deps, rpc::Peer peer, Subject subject,
                         Reply<void> on_lost)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      peer_(std::move(peer)),
      subject_(std::move(subject)),
      on_lost_(std::move(on_lost)),
      id_(runtime().Random()),
      complete_(Guard(deps, peer_, id_)) {
  RenewLater();
}

void RemoteLease::Join(const wire::Supply::Line& line, Reply<wire::Offers::Place> reply) {
  wire::Request request = NewSupply();
  *request.mutable_supply()->mutable_line() = line;
  Send(std::move(request), std::move(reply).From<wire::Offers>(
                               [](const wire::Offers& offers) { return offers.place(); }));
}

uint64_t RemoteLease::Ask(const std::string& holder_port, const std::vector<StagedPiece*>& pieces,
                          uint32_t most_delta_percent, Reply<wire::Offers> reply) {
  wire::Request request = NewSupply();
  wire::Supply& supply = *request.mutable_supply();
  supply.set_batch(++batches_started_);
  supply.set_port(holder_port);
  if (std::ranges::any_of(pieces,
                          [](const StagedPiece* piece) { return piece->base.has_value(); })) {
    supply.set_most_delta_percent(most_delta_percent);
    for (const StagedPiece* piece : pieces) WriteBase(piece->base, *supply.add_bases());
  }
  for (const StagedPiece* staged : pieces) {
    const plan::Piece& piece = *staged->piece;
    if (subject_.relay) {
      supply.mutable_relay()->add_piece_ids(absl::Uint128High64(piece.id));
      supply.mutable_relay()->add_piece_ids(absl::Uint128Low64(piece.id));
      continue;
    }
    wire::Supply::Piece& entry = *supply.add_pieces();
    const auto& parts = subject_.parts;
    entry.set_part(static_cast<uint32_t>(std::distance(parts.begin(), parts.find(piece.rank))));
    piece.cuts.Write(entry);
  }
  Send(std::move(request), std::move(reply));
  return batches_started_;
}

void RemoteLease::SetIdle(bool idle) {
  if (std::exchange(idle_, idle) != idle) Send(NewSupply(), {});
}

void RemoteLease::Flush() {
  if (!finished_batches_.empty()) Send(NewSupply(), {});
}

wire::Offers::Wait RemoteLease::wait() const {
  return Now() - waited_at_ < 2 * engine::kRelayPatience ? wait_ : wire::Offers::NONE;
}

void RemoteLease::RenewLater() {
  heartbeat_ = After(engine::kLeaseLifetime / 4, [this] {
    Send(NewSupply(), {});
    RenewLater();
  });
}

// Every request names the subject, so that whichever arrives first can take the lease.
wire::Request RemoteLease::NewSupply() {
  wire::Request request;
  wire::Supply& supply = *request.mutable_supply();
  supply.set_lease(id_);
  supply.set_idle(idle_);
  for (const auto& [rank, part] : subject_.parts) supply.add_parts(part);
  if (subject_.relay) *supply.mutable_relay() = *subject_.relay;
  for (const uint64_t batch : std::exchange(finished_batches_, {})) supply.add_finished(batch);
  return request;
}

void RemoteLease::Send(wire::Request request, Reply<wire::Offers> reply) {
  auto on_response = [this, finished = request.supply().finished(),
                      batch = request.supply().batch(),
                      reply = std::move(reply)](absl::StatusOr<wire::Response> response) mutable {
    if (batch != 0 && reply.abandoned()) {
      Finish(batch);
      Flush();
    }
    if (!response.ok()) {
      finished_batches_.insert(finished_batches_.end(), finished.begin(), finished.end());
      if (absl::IsNotFound(response.status())) on_lost_(response.status());
      return reply(response.status());
    }
    if (response->offers().wait() != wire::Offers::NONE) {
      wait_ = response->offers().wait();
      waited_at_ = Now();
    }
    reply(std::move(*response->mutable_offers()));
  };
  deps_.peers.Call(peer_, std::move(request), Then<wire::Response>(std::move(on_response)));
}

}  // namespace rdmad::pull
