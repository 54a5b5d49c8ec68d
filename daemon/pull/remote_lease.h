#pragma once

#include <cstdint>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::pull {

// A reader's lease on some of a holder's parts, which keeps them there whatever retires. Its first
// Join takes it, and it is renewed for as long as this lives.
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

  // Has the holder told, when the lease ends, that it may send others to this node.
  void MarkComplete() { subject_.set_complete(true); }

 private:
  void Send(wire::Lease request, Reply<wire::Place> reply);

  const rpc::PeerCaller peers_;
  rpc::Peer holder_;
  wire::Lease subject_;  // Every request names it, so that whichever arrives first can take it.
  Reply<void> on_lost_;
  std::optional<Timer> renewal_;  // From the first request on.
};

}  // namespace rdmad::pull
