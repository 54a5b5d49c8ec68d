#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "daemon/fabric/rail.h"
#include "daemon/transfer/rail_setup.h"
#include "daemon/transfer/remote_lease.h"
#include "daemon/transfer/striper.h"

namespace rdmad {

// Reads pieces from a holder over the rails of one route, with several batches in flight on each,
// and checks each piece where it will be installed from (CHECKED). A rail that fails hands its
// pieces to the others, once its reads have drained (PINNED).
class RailRound final : public Activity {
 public:
  struct Spec {
    wire::Process holder;
    std::vector<RailUse> rails;
    SegmentRef segment;
    std::deque<StagedPiece*> pieces;
    OnPiece on_piece;
    std::function<void(const Finding&)> on_host_staging;
  };

  // `done` gets an error if pieces are left, as when there is no rail for them. No read is then
  // under way. `lease` must outlive this.
  RailRound(const NodeContext& context, RemoteLease& lease, LandingPool& landing, Spec spec,
            Reply<void> done);

  const absl::Status& trouble() const { return trouble_; }

 private:
  struct Batch {
    size_t rail = 0;
    uint64_t number = 0;  // The lease's.
    uint64_t size_bytes = 0;
    size_t unfinished = 0;
    bool intact = true;
  };
  using BatchRef = std::shared_ptr<Batch>;

  void Start(RailSetup setup);
  void Pump();
  bool StartBatch();
  void OnOffers(const BatchRef& batch, const std::vector<StagedPiece*>& pieces,
                const absl::StatusOr<wire::Offers>& offers);
  void Read(const BatchRef& batch, StagedPiece* piece, const wire::Offers::Offer& offer);
  void ReadVia(const BatchRef& batch, StagedPiece* piece, const wire::Offers::Offer& offer,
               const Slice& via);
  void OnPieceDone(const BatchRef& batch, StagedPiece* piece, const absl::Status& result);
  void Requeue(StagedPiece* piece);
  void FinishBatch(const Batch& batch);
  void Blame(size_t rail, const absl::Status& cause);
  void Finish();
  void OnError(const absl::Status& error) override { done_(error); }

  const NodeContext& context_;
  RemoteLease& lease_;
  LandingPool& landing_;
  Spec spec_;  // Its `pieces` are those that no batch has.
  Reply<void> done_;
  RailSetup setup_;
  std::optional<Striper> striper_;
  std::vector<uint64_t> bytes_by_rail_;
  uint64_t queued_bytes_ = 0;
  size_t batches_in_flight_ = 0;
  absl::Status trouble_;   // The first failure.
  bool hopeless_ = false;  // The holder or a GPU has failed, which no other rail would mend.
};

}  // namespace rdmad
