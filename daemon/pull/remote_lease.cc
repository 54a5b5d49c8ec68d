#include "daemon/pull/remote_lease.h"

#include <utility>

#include "daemon/engine/tuning.h"

namespace rdmad::pull {

RemoteLease::RemoteLease(std::shared_ptr<Mailbox> owner, rpc::PeerCaller peers, rpc::Peer holder,
                         const std::vector<uint64_t>& parts, Reply<void> on_lost)
    : Activity(std::move(owner)),
      peers_(std::move(peers)),
      holder_(std::move(holder)),
      on_lost_(std::move(on_lost)) {
  subject_.set_id(runtime().Random());
  subject_.mutable_parts()->Add(parts.begin(), parts.end());
}

// Ends the lease through the mailbox, so that nothing is sent once the node has stopped.
RemoteLease::~RemoteLease() {
  if (!renewal_) return;
  wire::Request request;
  *request.mutable_lease() = std::move(subject_);
  request.mutable_lease()->set_end(true);
  mailbox()->Post([peers = peers_, holder = holder_, request = std::move(request)]() mutable {
    peers.Call(holder, std::move(request), {});
  });
}

void RemoteLease::Join(const wire::Lease::Line& line, Reply<wire::Place> reply) {
  wire::Lease request = subject_;
  *request.mutable_line() = line;
  Send(std::move(request), std::move(reply));
}

void RemoteLease::SetIdle(bool idle) {
  if (subject_.idle() == idle) return;
  subject_.set_idle(idle);
  Send(subject_, {});
}

void RemoteLease::Send(wire::Lease request, Reply<wire::Place> reply) {
  renewal_ = After(engine::kLeaseLifetime / 4, [this] { Send(subject_, {}); });
  wire::Request call;
  *call.mutable_lease() = std::move(request);
  auto on_response =
      [this, reply = std::move(reply)](const absl::StatusOr<wire::Response>& response) mutable {
        if (absl::IsNotFound(response.status())) on_lost_(response.status());
        response.ok() ? reply(response->place()) : reply(response.status());
      };
  peers_.Call(holder_, std::move(call), Then<wire::Response>(std::move(on_response)));
}

}  // namespace rdmad::pull
