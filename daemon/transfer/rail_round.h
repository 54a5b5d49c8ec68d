#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "daemon/fabric/rail.h"
#include "daemon/transfer/remote_lease.h"
#include "daemon/transfer/striper.h"

namespace rdmad {

// Told of each piece that has arrived, or that failed its checksum.
using OnPiece = std::function<void(StagedPiece& piece, bool intact)>;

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
  };

  // `done` gets an error if pieces are left, as when there is no rail for them. No read is then
  // under way. `lease` must outlive this.
  RailRound(const NodeContext& context, RemoteLease& lease, Spec spec, Reply<void> done);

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

  // What a worker finds out before the first read.
  struct Pinned {
    std::vector<absl::Status> by_rail;
    int numa_node = -1;
  };

  void Start(const Pinned& pinned);
  void Pump();
  bool StartBatch();
  void OnOffers(const BatchRef& batch, const std::vector<StagedPiece*>& pieces,
                const absl::StatusOr<wire::Offers>& offers);
  void Read(const BatchRef& batch, StagedPiece* piece, const wire::Offers::Offer& offer);
  void OnPieceDone(const BatchRef& batch, StagedPiece* piece, const absl::Status& result);
  void Requeue(StagedPiece* piece);
  void FinishBatch(const Batch& batch);
  void Blame(size_t rail, const absl::Status& cause);
  void Finish();
  void OnError(const absl::Status& error) override { done_(error); }

  const NodeContext& context_;
  RemoteLease& lease_;
  Spec spec_;  // Its `pieces` are those that no batch has.
  Reply<void> done_;
  std::optional<Striper> striper_;
  std::vector<uint64_t> bytes_by_rail_;
  uint64_t queued_bytes_ = 0;
  size_t batches_in_flight_ = 0;
  absl::Status trouble_;  // The first failure.
  bool holder_failed_ = false;
};

}  // namespace rdmad
