#include "daemon/transfer/rail_round.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/movement.h"
#include "daemon/monitor/monitor.h"
#include "daemon/transfer/batches.h"

namespace rdmad {

namespace {

constexpr absl::Duration kDrainPatience = absl::Seconds(1);

// `via` is where the transport put the piece, which may be `target` itself.
absl::Status Check(Gpus& gpus, const Slice& via, const Slice& target, uint64_t expected) {
  const bool landed = via.segment != target.segment;
  if (landed) RDMAD_RETURN_IF_ERROR(CopySlice(gpus, via, target));
  RDMAD_ASSIGN_OR_RETURN(const uint64_t actual,
                         landed ? ChecksumOf(target) : ChecksumAfterRead(target));
  if (actual == expected) return absl::OkStatus();
  return Diagnose(Problem::kCorruptData,
                  DataLoss("a piece failed its checksum, and was not installed"));
}

}  // namespace

RailRound::RailRound(const NodeContext& context, RemoteLease& lease, Receiver& receiver, Spec spec,
                     Reply<void> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      lease_(lease),
      receiver_(receiver),
      spec_(std::move(spec)),
      done_(std::move(done)),
      bytes_by_rail_(spec_.rails.size()) {
  for (const StagedPiece* piece : spec_.pieces) queued_bytes_ += piece->piece->size_bytes;
  const absl::StatusOr<SegmentRef> pool =
      spec_.segment->gpu() != nullptr ? receiver.landing.segment() : SegmentRef();
  const auto set_up = [gpus = context.gpus, rails = spec_.rails, segment = spec_.segment,
                       pool]() -> absl::StatusOr<RailSetup> {
    RDMAD_RETURN_IF_ERROR(pool.status());
    return SetUpRails(*gpus, rails, segment, *pool);
  };
  Offload(WorkOn(*spec_.segment, Work::kBlocking), set_up,
          IfOk<RailSetup>(std::bind_front(&RailRound::Start, this)));
}

void RailRound::Stop() {
  starting_.reset();
  if (reads_.empty()) Finish();
}

void RailRound::Hurry() {
  hurry_ = After(kDrainPatience, [this] {
    for (const size_t rail : std::set(reads_.begin(), reads_.end())) {
      Blame(rail, Diagnose(Problem::kNoResponse, Unavailable("a relay's reads did not finish")));
    }
  });
}

void RailRound::Start(RailSetup setup) {
  setup_ = std::move(setup);
  if (setup_.host_staging) spec_.on_host_staging(*setup_.host_staging);
  std::vector<Striper::Rail> rails;
  rails.reserve(spec_.rails.size());
  for (size_t i = 0; i < spec_.rails.size(); ++i) {
    rails.push_back({spec_.rails[i].bytes_per_second, setup_.ways[i].is_far});
  }
  striper_.emplace(rails);
  for (size_t rail = 0; rail < rails.size(); ++rail) {
    if (!setup_.ways[rail].chosen) striper_->Drop(rail);
    if (!setup_.ways[rail].registered.ok()) Blame(rail, setup_.ways[rail].registered);
  }
  Pump();
}

void RailRound::Pump() {
  if (!starting_) return;
  while (!spec_.pieces.empty() && !hopeless_ && StartBatch()) continue;
  if (open_batches_.empty()) return Finish();
  lease_.Flush();  // Batches that are still to come may be waiting for the space that these took.
}

bool RailRound::StartBatch() {
  // Towards the end batches get smaller, so that every rail has some.
  const size_t share = spec_.pieces.size() / std::max<size_t>(striper_->CountLive(), 1);
  const auto end =
      spec_.pieces.begin() + static_cast<int>(std::clamp<size_t>(share, 1, kPiecesPerBatch));
  const std::vector<StagedPiece*> pieces(spec_.pieces.begin(), end);
  const auto batch = std::make_shared<Batch>(Batch{.started = Now(), .unfinished = pieces.size()});
  for (const StagedPiece* piece : pieces) batch->size_bytes += piece->piece->size_bytes;

  const std::optional<size_t> rail = striper_->Choose(batch->size_bytes, queued_bytes_);
  if (!rail) return false;
  batch->rail = *rail;
  spec_.pieces.erase(spec_.pieces.begin(), end);
  queued_bytes_ -= batch->size_bytes;
  striper_->OnStarted(*rail, batch->size_bytes, Now());
  batch->number = lease_.Ask(
      spec_.rails[*rail].rail->holder_port, pieces,
      starting_->Then<wire::Offers>(std::bind_front(&RailRound::OnOffers, this, batch, pieces)));
  open_batches_[batch->number] = batch;
  return true;
}

void RailRound::OnOffers(const BatchRef& batch, const std::vector<StagedPiece*>& pieces,
                         const absl::StatusOr<wire::Offers>& offers) {
  if (!offers.ok()) {
    hopeless_ = true;
    trouble_.Update(offers.status());
  } else if (offers->has_obstacle()) {
    Blame(batch->rail, WithContext(FromWire(offers->obstacle()).ToError(), "on the holder"));
  } else if (std::cmp_equal(offers->offers_size(), pieces.size())) {
    if (offers->has_host_staging()) {
      const absl::Status why = FromWire(offers->host_staging()).ToError();
      spec_.on_host_staging(Finding::Of(WithContext(why, "on node " + Quote(spec_.holder.node()))));
    }
    batch->fresh = offers->wait() != wire::Offers::NONE;
    for (auto piece = pieces.begin(); const wire::Offers::Offer& offer : offers->offers()) {
      if (offer.declined()) {
        declined_ = true;
        batch->intact = false;
        if (--batch->unfinished == 0) FinishBatch(*batch);
      } else {
        Admit({batch, *piece, FromWire(offer.slice()), offer.checksum()});
      }
      ++piece;
    }
    return;
  }
  batch->intact = false;
  for (StagedPiece* piece : pieces) Requeue(piece);
  FinishBatch(*batch);
}

void RailRound::Admit(Read read) {
  if (!receiver_.throttle.limits()) return EnterWindow(std::move(read));
  receiver_.throttle.Take(spec_.sync.model, read.piece->piece->size_bytes,
                          starting_->Then<void>([this, read](const auto&) { EnterWindow(read); }));
}

void RailRound::EnterWindow(Read read) {
  if (const std::optional<ReadWindow::Pass> pass = receiver_.window.TryEnter()) {
    read.pass = *pass;
    return FindTarget(std::move(read));
  }
  receiver_.window.Wait(read.batch->fresh,
                        starting_->Then<ReadWindow::Pass>([this, read](const auto& pass) mutable {
                          read.pass = pass.value_or(read.pass);
                          FindTarget(std::move(read));
                        }));
}

void RailRound::FindTarget(Read read) {
  if (!setup_.ways[read.batch->rail].lands) return ReadVia(read, read.piece->In(spec_.segment));
  const uint64_t size_bytes = read.piece->piece->size_bytes;
  receiver_.landing.Take(
      spec_.holder.node(), size_bytes,
      starting_->Then<Slice>([this, read = std::move(read)](const absl::StatusOr<Slice>& slot) {
        slot.ok() ? ReadVia(read, *slot) : OnPieceDone(read, slot.status());
      }));
}

void RailRound::ReadVia(const Read& read, const Slice& via) {
  const Rail& rail = *spec_.rails[read.batch->rail].rail;
  const Slice target = read.piece->In(spec_.segment);
  auto check = [gpus = context_.gpus, port = std::weak_ptr(rail.port), via, target,
                expected = read.checksum] {
    absl::Status result = Check(*gpus, via, target, expected);
    if (absl::IsDataLoss(result) && via.segment->gpu() != nullptr) {
      if (const auto open = port.lock()) gpus->ladder().Distrust(open, via.segment->gpu()->info());
    }
    return result;
  };
  read.piece->being_read = true;
  Reply<void> checked =
      Then<void>([this, read, entry = reads_.insert(read.batch->rail)](const absl::Status& result) {
        reads_.erase(entry);
        read.piece->being_read = false;
        OnPieceDone(read, result);
        if (!starting_) Stop();
      });
  // From the transport's thread straight to a worker, while the bytes are still in the cache.
  rail.channel->Read(
      read.source, via,
      [&workers = runtime(), kind = WorkOn(*target.segment), guard = lease_.guard(),
       check = std::move(check), checked = std::move(checked)](const absl::Status& moved) mutable {
        if (!moved.ok()) return checked(Finding::Of(moved).ToError());
        workers.Offload(kind, [check = std::move(check), checked = std::move(checked)]() mutable {
          checked(check());
        });
      });
}

void RailRound::OnPieceDone(const Read& read, const absl::Status& result) {
  const auto& [batch, piece, source, checksum, pass] = read;
  receiver_.window.Leave(pass);
  if (result.ok()) piece->checksum = checksum;
  if (result.ok() || absl::IsDataLoss(result)) spec_.on_piece(*piece, result.ok());
  if (result.ok()) {
    bytes_by_rail_[batch->rail] += piece->piece->size_bytes;
    batch->arrived_bytes += piece->piece->size_bytes;
  } else {
    batch->intact = false;
    context_.monitor.Send(&Monitor::OnRetry, Retry::kPiece);
    Requeue(piece);
    Blame(batch->rail, result);
  }
  if (--batch->unfinished == 0) FinishBatch(*batch);
}

// In its old place, because the readers behind this node wait for pieces in that order.
void RailRound::Requeue(StagedPiece* piece) {
  spec_.pieces.insert(std::ranges::lower_bound(spec_.pieces, piece), piece);
  queued_bytes_ += piece->piece->size_bytes;
}

void RailRound::FinishBatch(const Batch& batch) {
  open_batches_.erase(batch.number);
  Record(batch);
  striper_->OnFinished(batch.rail, batch.size_bytes, batch.intact, Now());
  lease_.Finish(batch.number);
  Pump();
}

void RailRound::Record(const Batch& batch) const {
  if (batch.arrived_bytes == 0) return;
  const std::string& port = spec_.rails[batch.rail].rail->port->info().name;
  context_.monitor.Send(&Monitor::OnReceived, port, batch.arrived_bytes);
  context_.monitor.Send(&Monitor::OnSpan, spec_.sync,
                        Span{Phase::kRead, absl::StrCat(port, " from ", spec_.holder.node()),
                             batch.started, Now(), batch.arrived_bytes});
}

void RailRound::Blame(size_t rail, const absl::Status& cause) {
  trouble_.Update(cause);
  if (Finding::Of(cause).problem == Problem::kGpuFailed) {
    hopeless_ = true;
    return;
  }
  striper_->Drop(rail);
  context_.fabric.Send(&Fabric::OnRailFailed, spec_.holder, spec_.rails[rail].rail, cause);
}

void RailRound::Finish() {
  if (!done_.pending()) return;
  ForgetCallbacks();
  for (size_t i = 0; striper_ && i < spec_.rails.size(); ++i) {
    context_.fabric.Send(
        &Fabric::OnRailUsed, spec_.holder,
        RailUse{spec_.rails[i].rail, bytes_by_rail_[i], striper_->MeasuredSpeed(i)});
  }
  for (const auto& [number, batch] : open_batches_) {
    Record(*batch);
    lease_.Finish(number);
  }
  if (!starting_) {
    lease_.Flush();
    return done_(absl::CancelledError());
  }
  if (!spec_.pieces.empty()) return done_(trouble_);
  done_(declined_ ? NotFound("it does not have all of the pieces") : absl::OkStatus());
}

}  // namespace rdmad
