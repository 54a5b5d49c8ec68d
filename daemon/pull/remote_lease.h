#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/staged_piece.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::pull {

// A reader's lease with a holder or a relay. Its first request takes it, it is renewed for as long
// as this lives, and every request for pieces goes through it.
class RemoteLease final : public Activity {
 public:
  // One or the other.
  struct Subject {
    std::map<int, uint64_t> parts;             // IDs, by rank.
    std::optional<wire::Supply::Relay> relay;  // With no pieces.
  };

  // `on_lost` is answered if a holder no longer has the parts.
  RemoteLease(const Dependencies& deps, rpc::Peer peer, Subject subject, Reply<void> on_lost);

  // The lease also lasts until these are gone. Ending it under a read would fail that read, and
  // with it a rail that other fetches share (ALONE).
  std::shared_ptr<void> guard() const { return complete_; }

  // For when the peer's address has changed.
  void MoveTo(const std::string& address) { peer_.address = address; }

  // Asks a holder whom to read from. ABORTED means that it is stopping, and gives no lease.
  void Join(const wire::Supply::Line& line, Reply<wire::Offers::Place> reply);

  // Tells a holder whether this reader is only waiting for its own memory.
  void SetIdle(bool idle);

  // Has the holder told, when the lease ends, that it may send others to this node.
  void MarkComplete() { *complete_ = true; }

  // Returns the batch's number, for Finish. If `reply` is abandoned, the batch finishes itself.
  uint64_t Ask(const std::string& holder_port, const std::vector<StagedPiece*>& pieces,
               uint32_t most_delta_percent, Reply<wire::Offers> reply);

  // The holder hears of it with the next request, or at Flush, and then reuses the batch's space.
  void Finish(uint64_t batch) { finished_batches_.push_back(batch); }
  void Flush();

  // What a relay has lately said that it waits for.
  wire::Offers::Wait wait() const;

 private:
  void RenewLater();
  wire::Request NewSupply();
  void Send(wire::Request request, Reply<wire::Offers> reply);

  const Dependencies& deps_;
  rpc::Peer peer_;
  const Subject subject_;
  Reply<void> on_lost_;
  const uint64_t id_;
  const std::shared_ptr<bool> complete_;  // Its deleter ends the lease.
  bool idle_ = false;
  uint64_t batches_started_ = 0;
  std::vector<uint64_t> finished_batches_;
  wire::Offers::Wait wait_ = wire::Offers::NONE;
  absl::Time waited_at_;
  Timer heartbeat_;
};

}  // namespace rdmad::pull
