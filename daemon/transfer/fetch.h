#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/network/peer_calls.h"
#include "daemon/planner/piece.h"
#include "daemon/transfer/rail.h"

namespace rdmad {

// A piece, and its place in a staging segment.
struct StagedPiece {
  const Piece* piece = nullptr;
  uint64_t offset_bytes = 0;
  std::string transport;  // Set once the bytes are in place and have passed their checksum.
};

struct ReceiveCounters {
  uint64_t bytes = 0;
  uint64_t checksum_failures = 0;
};

// Brings pieces from one holder. It leases them at once, keeps several batches in flight, and
// checks each piece where it will be installed from (CHECKED). After any failure it lets all reads
// drain (PINNED), then goes on with what is missing over the rail that the link offers next.
class Fetch final : public Activity {
 public:
  struct Spec {
    wire::Member holder;
    std::map<int, uint64_t> parts;     // From rank to part ID.
    std::vector<StagedPiece*> pieces;  // Must outlive the fetch.
  };

  Fetch(const NodeContext& context, Spec spec, ReceiveCounters& counters, Reply<void> done);

  // Gives the pieces somewhere to go.
  void Start(SegmentRef segment);

  const std::string& node() const { return spec_.holder.process().node(); }
  const std::map<std::string, v1::Route>& routes() const { return routes_; }  // By transport.
  bool complete() const { return missing_ == 0; }

  // "node 'b' has 12 of 40 pieces to go", and the last thing that went wrong.
  std::string DescribeWait() const;

 private:
  void Heartbeat();
  void Renew();
  void FindRail();
  void Pump();
  void AskForBatch();
  void OnOffers(uint64_t batch, const std::vector<StagedPiece*>& pieces,
                const absl::StatusOr<wire::Response>& response);
  void Read(uint64_t batch, StagedPiece* piece, const wire::Offers::Offer& offer);
  void OnPieceDone(uint64_t batch, StagedPiece* piece, const absl::Status& result);
  void FinishBatch(uint64_t batch);
  void BlameRail(const absl::Status& cause);
  void StartDraining(const absl::Status& cause);
  void OnError(const absl::Status& error) override;
  void Retry();
  void Finish(const absl::Status& result);

  wire::Request NewSupply();
  void Send(wire::Request request, Reply<wire::Response>::Callback handler);

  const NodeContext& context_;
  const Spec spec_;
  ReceiveCounters& counters_;
  Reply<void> done_;
  const uint64_t lease_;
  std::shared_ptr<void> lease_guard_;  // Reads hold it too.
  SegmentRef segment_;
  RailRef rail_;  // Null between rounds.
  std::map<std::string, v1::Route> routes_;

  std::deque<StagedPiece*> queue_;
  size_t missing_;
  std::map<uint64_t, size_t> batches_;  // In flight, with how many pieces each has unfinished.
  uint64_t batches_started_ = 0;
  std::vector<uint64_t> finished_batches_;  // The holder has not heard of these yet.

  absl::Status trouble_;  // The first failure of this round, or of the last if this has none.
  bool draining_ = false;
  int fruitless_rounds_ = 0;
  Timer heartbeat_;
  Timer pause_;
};

}  // namespace rdmad
