#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/network/peer_calls.h"
#include "daemon/transfer/staged_piece.h"

namespace rdmad {

// A reader's lease on some of a holder's parts. It is taken at once and renewed for as long as
// this lives, and every request for pieces goes through it.
class RemoteLease final : public Activity {
 public:
  // `parts` maps ranks to part IDs. `on_lost` is answered if the holder no longer has them.
  RemoteLease(const NodeContext& context, std::string holder_address, std::map<int, uint64_t> parts,
              Reply<void> on_lost);

  // The lease also lasts until these are gone. Ending it under a read would fail that read, and
  // with it a rail that other fetches share (ALONE).
  std::shared_ptr<void> guard() const { return guard_; }

  // Returns the batch's number, for Finish.
  uint64_t Ask(const std::string& holder_port, const std::vector<StagedPiece*>& pieces,
               Reply<wire::Offers> reply);

  // The holder hears of it with the next request, or at Flush, and then reuses the batch's space.
  void Finish(uint64_t batch) { finished_batches_.push_back(batch); }
  void Flush();

 private:
  void Heartbeat();
  void Renew();
  wire::Request NewSupply();
  void Send(wire::Request request, Reply<wire::Offers> reply);

  const NodeContext& context_;
  const std::string holder_address_;
  const std::map<int, uint64_t> parts_;
  Reply<void> on_lost_;
  const uint64_t id_;
  const std::shared_ptr<void> guard_;
  uint64_t batches_started_ = 0;
  std::vector<uint64_t> finished_batches_;
  Timer heartbeat_;
};

}  // namespace rdmad
