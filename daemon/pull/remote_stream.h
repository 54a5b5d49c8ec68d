#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/engine/offer.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::pull {

// The reader's end of a stream: it names some pieces to a source, and turns the answers into offers
// for an engine. It validates everything in an answer that could make this node write where it
// should not.
class RemoteStream final : public Activity {
 public:
  struct Answer {
    std::vector<engine::Offer> offers;
    wire::Offers rest;  // Without its batches.
  };

  // The constructor adds the pieces' IDs and bases to `open`. The pieces must outlive the stream.
  RemoteStream(std::shared_ptr<Mailbox> owner, rpc::PeerCaller peers, rpc::Peer source,
               wire::Read::Open open, std::vector<engine::StagedPiece*> pieces);

  // Whether some pieces have been neither offered nor declined.
  bool has_more() const { return unanswered_ > 0; }

  // Only one call at a time. The first call opens the stream.
  void AskForMore(Reply<Answer> reply);

  // Keeps the stream open, and asks for no offers. `read_bytes` are the totals so far, by rail.
  void TellProgress(std::vector<uint64_t> read_bytes, Reply<wire::Offers> reply);
  // Asks the source to hash its own bytes of `pieces` again. Asks for no offers.
  void Recheck(const std::vector<uint32_t>& pieces, Reply<wire::Offers> reply);

  // Returns a function that takes the final `read_bytes`, on any thread. The stream closes once
  // both that function and this object are destroyed. Closing it under a read would fail that read,
  // and with it a rail that other fetches share (ALONE).
  std::function<void(std::vector<uint64_t>)> HoldOpen() const;

 private:
  class Closer;

  absl::StatusOr<Answer> Parse(wire::Offers offers);
  absl::Status ParseBatch(const wire::Offers::Batch& batch, std::vector<engine::Offer>& offers);
  absl::Status MarkAnswered(uint32_t piece);
  void OnBatchFinished(uint64_t batch);
  void Send(wire::Read request, Reply<wire::Offers> reply);

  const rpc::PeerCaller peers_;
  const rpc::Peer source_;
  const uint64_t id_;
  const size_t rails_;
  const std::vector<engine::StagedPiece*> pieces_;
  const std::shared_ptr<Closer> closer_;

  wire::Read next_;  // The next request for more offers.
  std::vector<std::shared_ptr<const engine::RemoteRegion>> standing_;  // As in wire::Offers::Batch.
  std::vector<bool> answered_;
  size_t unanswered_;
  std::vector<uint64_t> finished_;  // Finished batches that the source may not know of.
};

}  // namespace rdmad::pull
