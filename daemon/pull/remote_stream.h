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
// for an engine. It trusts nothing in them that could make this node write where it should not.
class RemoteStream final : public Activity {
 public:
  struct Answer {
    std::vector<engine::Offer> offers;
    wire::Offers rest;  // Without its batches.
  };

  // `open` lacks only the pieces' IDs and bases. The pieces must outlive this.
  RemoteStream(std::shared_ptr<Mailbox> owner, rpc::PeerCaller peers, rpc::Peer source,
               wire::Read::Open open, std::vector<engine::StagedPiece*> pieces);

  // Whether some pieces have been neither offered nor declined.
  bool has_more() const { return unanswered_ > 0; }

  // One at a time. The first opens the stream.
  void AskForMore(Reply<Answer> reply);

  // These two keep the stream open, and ask for no offers. `read_bytes` are so far, by rail.
  void TellProgress(std::vector<uint64_t> read_bytes, Reply<wire::Offers> reply);
  void Recheck(const std::vector<uint32_t>& pieces, Reply<wire::Offers> reply);

  // Returns a function for any thread, which takes the last `read_bytes`. The stream closes once
  // that has been called, and this is gone. Closing it under a read would fail that read, and with
  // it a rail that other fetches share (ALONE).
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

  wire::Read next_;  // What the next call for more has to say.
  std::vector<std::shared_ptr<const engine::RemoteRegion>> standing_;  // As in wire::Offers::Batch.
  std::vector<bool> answered_;
  size_t unanswered_;
  std::vector<uint64_t> finished_;  // Batches, of which the source may not have heard.
};

}  // namespace rdmad::pull
