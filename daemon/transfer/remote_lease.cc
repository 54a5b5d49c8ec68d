#include "daemon/transfer/remote_lease.h"

#include <utility>

#include "daemon/transfer/batches.h"

namespace rdmad {
namespace {

// Ends the lease when the last reference goes, on whichever thread.
std::shared_ptr<void> Guard(const NodeContext& context, const std::string& holder, uint64_t lease) {
  return {nullptr, [&context, scheduler = context.scheduler.mailbox(), holder, lease](void*) {
            scheduler->Post([&context, holder, lease] {
              wire::Request request;
              request.mutable_supply()->set_lease(lease);
              request.mutable_supply()->set_end_lease(true);
              CallPeer(context, holder, std::move(request), {});
            });
          }};
}

}  // namespace

RemoteLease::RemoteLease(const NodeContext& context, std::string holder_address,
                         std::map<int, uint64_t> parts, Reply<void> on_lost)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      holder_address_(std::move(holder_address)),
      parts_(std::move(parts)),
      on_lost_(std::move(on_lost)),
      id_(runtime().Random()),
      guard_(Guard(context, holder_address_, id_)) {
  Heartbeat();
}

uint64_t RemoteLease::Ask(const std::string& holder_port, const std::vector<StagedPiece*>& pieces,
                          Reply<wire::Offers> reply) {
  wire::Request request = NewSupply();
  wire::Supply& supply = *request.mutable_supply();
  supply.set_batch(++batches_started_);
  supply.set_port(holder_port);
  for (const StagedPiece* staged : pieces) {
    wire::Supply::Piece& entry = *supply.add_pieces();
    entry.set_part(
        static_cast<uint32_t>(std::distance(parts_.begin(), parts_.find(staged->piece->rank))));
    for (const auto& [shard, box] : staged->piece->cuts) {
      wire::Supply::Cut& cut = *entry.add_cuts();
      cut.set_shard(shard);
      WriteBox(box, cut);
    }
  }
  Send(std::move(request), std::move(reply));
  return batches_started_;
}

void RemoteLease::Flush() {
  if (!finished_batches_.empty()) Renew();
}

void RemoteLease::Heartbeat() {
  Renew();
  heartbeat_ = After(kLeaseLifetime / 4, [this] { Heartbeat(); });
}

void RemoteLease::Renew() { Send(NewSupply(), {}); }

// Every request names the parts, so that whichever arrives first can take the lease.
wire::Request RemoteLease::NewSupply() {
  wire::Request request;
  wire::Supply& supply = *request.mutable_supply();
  supply.set_lease(id_);
  for (const auto& [rank, part] : parts_) supply.add_parts(part);
  for (const uint64_t batch : std::exchange(finished_batches_, {})) supply.add_finished(batch);
  return request;
}

void RemoteLease::Send(wire::Request request, Reply<wire::Offers> reply) {
  auto on_response = [this, finished = request.supply().finished(),
                      reply = std::move(reply)](absl::StatusOr<wire::Response> response) mutable {
    if (response.ok()) return reply(std::move(*response->mutable_offers()));
    finished_batches_.insert(finished_batches_.end(), finished.begin(), finished.end());
    if (absl::IsNotFound(response.status())) on_lost_(response.status());
    reply(response.status());
  };
  CallPeer(context_, holder_address_, std::move(request),
           Then<wire::Response>(std::move(on_response)));
}

}  // namespace rdmad
