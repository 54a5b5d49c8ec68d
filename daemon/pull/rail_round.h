#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include <set>
#include "daemon/engine/rail_setup.h"
#include "daemon/engine/striper.h"
#include "daemon/fabric/rail.h"
#include "daemon/metrics/events.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/remote_lease.h"

namespace rdmad::pull {

// Reads pieces from a holder over the rails of one route, with several batches in flight on each,
// and checks each piece where it will be installed from (CHECKED). A rail that fails hands its
// pieces to the others, once its reads have drained (PINNED).
class RailRound final : public Activity {
 public:
  struct Spec {
    metrics::Sync sync;
    wire::Process holder;
    std::string transport;
    std::vector<fabric::RailUse> rails;
    SegmentRef segment;
    std::deque<StagedPiece*> pieces;  // In the order of their addresses.
    OnPiece on_piece;
    std::function<void(const Finding&)> on_host_staging;
  };

  // `done` gets an error if pieces are left: NOT_FOUND if a relay declined them. No read is then
  // under way. `lease` must outlive this.
  RailRound(const Dependencies& deps, RemoteLease& lease, Receiver& receiver, Spec spec,
            Reply<void> done);

  // As for a Leg.
  void Stop();
  void Hurry();

  const absl::Status& trouble() const { return trouble_; }

 private:
  struct Batch {
    size_t rail = 0;
    uint64_t number = 0;  // The lease's.
    absl::Time started;
    uint64_t size_bytes = 0;
    uint64_t arrived_bytes = 0;  // On the wire.
    size_t unfinished = 0;
    bool intact = true;
    bool fresh = false;  // The relay has only just had it.
  };
  using BatchRef = std::shared_ptr<Batch>;
  struct Read {
    BatchRef batch;
    StagedPiece* piece = nullptr;
    Slice base;  // Held from when it is named to the sender. It has no segment if there is none.
    RemoteSlice source;
    uint64_t checksum = 0;
    std::optional<uint64_t> delta_bytes;
    engine::ReadWindow::Pass pass = {};

    uint64_t wire_bytes() const { return delta_bytes.value_or(piece->piece->size_bytes); }
  };

  void Start(engine::RailSetup setup);
  void Pump();
  bool StartBatch();
  void OnOffers(const BatchRef& batch, std::vector<Read> reads,
                const absl::StatusOr<wire::Offers>& offers);
  void Take(Read read, const wire::Offers::Offer& offer);
  void Admit(Read read);
  void EnterWindow(Read read);
  void FindTarget(Read read);
  void ReadVia(const Read& read, const Slice& via);
  void OnPieceDone(const Read& read, const absl::Status& result);
  // Returns false if the earlier version cannot be why a shortened piece failed.
  bool DistrustBase(const Read& read, const absl::Status& cause) const;
  void OnArrived(const Read& read);
  void Requeue(StagedPiece* piece);
  void FinishBatch(const Batch& batch);
  void Record(const Batch& batch) const;
  void Blame(size_t rail, const absl::Status& cause);
  void Finish();
  void OnError(const absl::Status& error) override { done_(error); }

  const Dependencies& deps_;
  RemoteLease& lease_;
  Receiver& receiver_;
  Spec spec_;  // Its `pieces` are those that no batch has.
  Reply<void> done_;
  engine::RailSetup setup_;
  std::optional<engine::Striper> striper_;
  std::vector<uint64_t> bytes_by_rail_;
  uint64_t queued_bytes_ = 0;
  std::map<uint64_t, BatchRef> open_batches_;  // By number.
  std::multiset<size_t> reads_;                // The rail of each that is under way.
  // What leads up to a read is called back through this. It is gone once the round has stopped.
  std::optional<Activity> starting_{std::in_place, mailbox()};
  Timer hurry_;
  bool declined_ = false;
  bool shortened_ = false;  // Some piece came as less than itself.
  absl::Status trouble_;    // The first failure.
  bool hopeless_ = false;   // The holder or a GPU has failed, which no other rail would mend.
};

}  // namespace rdmad::pull
