#include "daemon/transfer/rail_round.h"

#include <algorithm>
#include <utility>

#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/transfer/batches.h"
#include "kernels/checksum.h"

namespace rdmad {

RailRound::RailRound(const NodeContext& context, RemoteLease& lease, Spec spec, Reply<void> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      lease_(lease),
      spec_(std::move(spec)),
      done_(std::move(done)),
      bytes_by_rail_(spec_.rails.size()) {
  for (const StagedPiece* piece : spec_.pieces) queued_bytes_ += piece->piece->size_bytes;
  const auto pin = [rails = spec_.rails, segment = spec_.segment] {
    Pinned pinned;
    for (const RailUse& use : rails) pinned.by_rail.push_back(use.rail->port->Register(segment));
    if (rails.size() > 1) pinned.numa_node = segment->FindNumaNode();
    return pinned;
  };
  Offload(Work::kBlocking, pin, IfOk<Pinned>([this](const Pinned& pinned) { Start(pinned); }));
}

void RailRound::Start(const Pinned& pinned) {
  std::vector<Striper::Rail> rails;
  for (const RailUse& use : spec_.rails) {
    const int node = use.rail->port->info().numa_node;
    rails.push_back({use.bytes_per_second,
                     /*is_far=*/node >= 0 && pinned.numa_node >= 0 && node != pinned.numa_node});
  }
  striper_.emplace(rails);
  for (size_t rail = 0; rail < rails.size(); ++rail) {
    if (!pinned.by_rail[rail].ok()) Blame(rail, pinned.by_rail[rail]);
  }
  Pump();
}

void RailRound::Pump() {
  while (!spec_.pieces.empty() && !holder_failed_ && StartBatch()) continue;
  if (batches_in_flight_ == 0) return Finish();
  lease_.Flush();  // Batches that are still to come may be waiting for the space that these took.
}

bool RailRound::StartBatch() {
  // Towards the end batches get smaller, so that every rail has some.
  const size_t share = spec_.pieces.size() / std::max<size_t>(striper_->CountLive(), 1);
  const auto end =
      spec_.pieces.begin() + static_cast<int>(std::clamp<size_t>(share, 1, kPiecesPerBatch));
  const std::vector<StagedPiece*> pieces(spec_.pieces.begin(), end);
  const auto batch = std::make_shared<Batch>(Batch{.unfinished = pieces.size()});
  for (const StagedPiece* piece : pieces) batch->size_bytes += piece->piece->size_bytes;

  const std::optional<size_t> rail = striper_->Choose(batch->size_bytes, queued_bytes_);
  if (!rail) return false;
  batch->rail = *rail;
  spec_.pieces.erase(spec_.pieces.begin(), end);
  queued_bytes_ -= batch->size_bytes;
  ++batches_in_flight_;
  striper_->OnStarted(*rail, batch->size_bytes, Now());
  batch->number =
      lease_.Ask(spec_.rails[*rail].rail->holder_port, pieces,
                 Then<wire::Offers>(std::bind_front(&RailRound::OnOffers, this, batch, pieces)));
  return true;
}

void RailRound::OnOffers(const BatchRef& batch, const std::vector<StagedPiece*>& pieces,
                         const absl::StatusOr<wire::Offers>& offers) {
  if (!offers.ok()) {
    holder_failed_ = true;
    trouble_.Update(offers.status());
  } else if (offers->has_obstacle()) {
    Blame(batch->rail, WithContext(FromWire(offers->obstacle()).ToError(), "on the holder"));
  } else if (std::cmp_equal(offers->offers_size(), pieces.size())) {
    for (int i = 0; StagedPiece * piece : pieces) Read(batch, piece, offers->offers(i++));
    return;
  }
  batch->intact = false;
  for (StagedPiece* piece : pieces) Requeue(piece);
  FinishBatch(*batch);
}

void RailRound::Read(const BatchRef& batch, StagedPiece* piece, const wire::Offers::Offer& offer) {
  const Slice target = {spec_.segment, piece->offset_bytes, piece->piece->size_bytes};
  Reply<void> checked = Then<void>(std::bind_front(&RailRound::OnPieceDone, this, batch, piece));
  // From the transport's thread straight to a worker, while the bytes are still in the cache.
  spec_.rails[batch->rail].rail->channel->Read(
      FromWire(offer.slice()), target,
      [&workers = runtime(), guard = lease_.guard(), target, expected = offer.checksum(),
       checked = std::move(checked)](const absl::Status& read) mutable {
        if (!read.ok()) return checked(Finding::Of(read).ToError());
        workers.Offload(Work::kCompute, [target, expected, checked = std::move(checked)]() mutable {
          checked(Checksum(target.bytes()) == expected
                      ? absl::OkStatus()
                      : Diagnose(Problem::kCorruptData,
                                 DataLoss("a piece failed its checksum, and was not installed")));
        });
      });
}

void RailRound::OnPieceDone(const BatchRef& batch, StagedPiece* piece, const absl::Status& result) {
  if (result.ok() || absl::IsDataLoss(result)) spec_.on_piece(*piece, result.ok());
  if (result.ok()) {
    bytes_by_rail_[batch->rail] += piece->piece->size_bytes;
  } else {
    batch->intact = false;
    Requeue(piece);
    Blame(batch->rail, result);
  }
  if (--batch->unfinished == 0) FinishBatch(*batch);
}

void RailRound::Requeue(StagedPiece* piece) {
  spec_.pieces.push_front(piece);
  queued_bytes_ += piece->piece->size_bytes;
}

void RailRound::FinishBatch(const Batch& batch) {
  --batches_in_flight_;
  striper_->OnFinished(batch.rail, batch.size_bytes, batch.intact, Now());
  lease_.Finish(batch.number);
  Pump();
}

void RailRound::Blame(size_t rail, const absl::Status& cause) {
  striper_->Drop(rail);
  trouble_.Update(cause);
  context_.fabric.Send(&Fabric::OnRailFailed, spec_.holder, spec_.rails[rail].rail, cause);
}

void RailRound::Finish() {
  for (size_t i = 0; i < spec_.rails.size(); ++i) {
    context_.fabric.Send(
        &Fabric::OnRailUsed, spec_.holder,
        RailUse{spec_.rails[i].rail, bytes_by_rail_[i], striper_->MeasuredSpeed(i)});
  }
  done_(spec_.pieces.empty() ? absl::OkStatus() : trouble_);
}

}  // namespace rdmad
