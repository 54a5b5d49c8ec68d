#pragma once

#include <cstdint>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::pull {

// A reader's lease on some of a holder's parts, which keeps them there even if their version
// retires. The first Join takes the lease, and it is renewed until this object is destroyed.
class RemoteLease final : public Activity {
 public:
  // `on_lost` is answered if the holder no longer has the parts.
  RemoteLease(std::shared_ptr<Mailbox> owner, rpc::PeerCaller peers, rpc::Peer holder,
              const std::vector<uint64_t>& parts, Reply<void> on_lost);
  ~RemoteLease() override;

  uint64_t id() const { return subject_.id(); }

  // For when the holder's address has changed.
  void MoveTo(const std::string& address) { holder_.address = address; }

  // Asks whom to read from. ABORTED means that the holder is stopping, and gives no lease.
  void Join(const wire::Lease::Line& line, Reply<wire::Place> reply);

  // Tells the holder whether this reader is only waiting for its own memory.
  void SetIdle(bool idle);

  // When the lease ends, tell the holder that it may send other readers to this node.
  void MarkComplete() { subject_.set_complete(true); }

 private:
  void Send(wire::Lease request, Reply<wire::Place> reply);

  const rpc::PeerCaller peers_;
  rpc::Peer holder_;
  wire::Lease subject_;  // In every request, so that whichever arrives first can take the lease.
  Reply<void> on_lost_;
  std::optional<Timer> renewal_;  // Set from the first request on.
};

}  // namespace rdmad::pull
