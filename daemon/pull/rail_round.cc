#include "daemon/pull/rail_round.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/engine/batches.h"
#include "daemon/engine/rebuild.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/movement.h"
#include "daemon/metrics/monitor.h"

namespace rdmad::pull {

namespace {

constexpr absl::Duration kDrainPatience = absl::Seconds(1);

// `via` is where the transport put its bytes, which may be within `target`. If there is a base,
// they are a delta.
absl::Status Check(gpu::Gpus& gpus, const Slice& base, const Slice& via, const Slice& target,
                   uint64_t expected) {
  if (base.segment != nullptr) {
    RDMAD_RETURN_IF_ERROR(engine::Rebuild(gpus, base, via, target));
  } else if (via.segment != target.segment) {
    RDMAD_RETURN_IF_ERROR(gpu::CopySlice(gpus, via, target));
  } else {
    RDMAD_RETURN_IF_ERROR(gpu::SettleReads(*target.segment));
  }
  RDMAD_ASSIGN_OR_RETURN(const uint64_t actual, gpu::ChecksumOf(target));
  if (actual == expected) return absl::OkStatus();
  return Diagnose(Problem::kCorruptData,
                  DataLoss("a piece failed its checksum, and was not installed"));
}

// In bytes a second.
double RatedSpeed(const std::vector<fabric::RailUse>& rails) {
  double gbps = 0;
  for (const fabric::RailUse& use : rails) gbps += use.rail->port->info().rated_gbps;
  return gbps * 1e9 / 8;
}

}  // namespace

RailRound::RailRound(const Dependencies& deps, RemoteLease& lease, Receiver& receiver, Spec spec,
                     Reply<void> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      lease_(lease),
      receiver_(receiver),
      spec_(std::move(spec)),
      done_(std::move(done)),
      bytes_by_rail_(spec_.rails.size()) {
  for (const StagedPiece* piece : spec_.pieces) queued_bytes_ += piece->piece->size_bytes;
  const auto pins = [](const fabric::RailUse& use) { return use.rail->port->info().pins_memory; };
  if (spec_.segment->gpu() == nullptr && std::ranges::none_of(spec_.rails, pins)) {
    Start({std::vector<engine::RailSetup::Way>(spec_.rails.size())});
    return;
  }
  const absl::StatusOr<SegmentRef> pool =
      spec_.segment->gpu() != nullptr ? receiver.landing.segment() : SegmentRef();
  const auto set_up = [gpus = deps.gpus, rails = spec_.rails, segment = spec_.segment,
                       pool]() -> absl::StatusOr<engine::RailSetup> {
    RDMAD_RETURN_IF_ERROR(pool.status());
    return engine::SetUpRails(*gpus, rails, segment, *pool);
  };
  Offload(gpu::WorkOn(*spec_.segment, Work::kBlocking), set_up,
          IfOk<engine::RailSetup>(std::bind_front(&RailRound::Start, this)));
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

void RailRound::Start(engine::RailSetup setup) {
  setup_ = std::move(setup);
  if (setup_.host_staging) spec_.on_host_staging(*setup_.host_staging);
  std::vector<engine::Striper::Rail> rails;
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
  const auto end = spec_.pieces.begin() +
                   static_cast<int>(std::clamp<size_t>(share, 1, engine::kPiecesPerBatch));
  const std::vector<StagedPiece*> pieces(spec_.pieces.begin(), end);
  const auto batch = std::make_shared<Batch>(Batch{.started = Now(), .unfinished = pieces.size()});
  for (const StagedPiece* piece : pieces) batch->size_bytes += piece->piece->size_bytes;

  const std::optional<size_t> rail = striper_->Choose(batch->size_bytes, queued_bytes_);
  if (!rail) return false;
  batch->rail = *rail;
  spec_.pieces.erase(spec_.pieces.begin(), end);
  queued_bytes_ -= batch->size_bytes;
  striper_->OnStarted(*rail, batch->size_bytes, Now());
  std::vector<Read> reads;
  reads.reserve(pieces.size());
  for (StagedPiece* piece : pieces) reads.push_back({batch, piece, piece->HoldBase()});
  batch->number = lease_.Ask(spec_.rails[*rail].rail->holder_port, pieces,
                             receiver_.deltas.MostPercent(spec_.transport, RatedSpeed(spec_.rails)),
                             starting_->Then<wire::Offers>(std::bind_front(
                                 &RailRound::OnOffers, this, batch, std::move(reads))));
  open_batches_[batch->number] = batch;
  return true;
}

void RailRound::OnOffers(const BatchRef& batch, std::vector<Read> reads,
                         const absl::StatusOr<wire::Offers>& offers) {
  if (!offers.ok()) {
    hopeless_ = true;
    trouble_.Update(offers.status());
  } else if (offers->has_obstacle()) {
    Blame(batch->rail,
          WithContext(fabric::FromWire(offers->obstacle()).ToError(), "on the holder"));
  } else if (std::cmp_equal(offers->offers_size(), reads.size())) {
    if (offers->has_host_staging()) {
      const absl::Status why = fabric::FromWire(offers->host_staging()).ToError();
      spec_.on_host_staging(Finding::Of(WithContext(why, "on node " + Quote(spec_.holder.node()))));
    }
    batch->fresh = offers->wait() != wire::Offers::NONE;
    for (auto read = reads.begin(); const wire::Offers::Offer& offer : offers->offers()) {
      Take(std::move(*read++), offer);
    }
    return;
  }
  batch->intact = false;
  for (const Read& read : reads) Requeue(read.piece);
  FinishBatch(*batch);
}

void RailRound::Take(Read read, const wire::Offers::Offer& offer) {
  if (offer.declined()) {
    declined_ = true;
    read.batch->intact = false;
    if (--read.batch->unfinished == 0) FinishBatch(*read.batch);
    return;
  }
  read.source = fabric::FromWire(offer.slice());
  read.checksum = offer.checksum();
  if (!offer.has_delta_bytes()) {
    read.base = {};
  } else if (offer.delta_bytes() < read.base.size_bytes) {
    read.delta_bytes = offer.delta_bytes();
  } else {
    return OnPieceDone(read, Internal("the sender offered a delta that was not asked for"));
  }
  Admit(std::move(read));
}

void RailRound::Admit(Read read) {
  if (!receiver_.throttle.limits()) return EnterWindow(std::move(read));
  receiver_.throttle.Take(spec_.sync.model, read.wire_bytes(),
                          starting_->Then<void>([this, read](const auto&) { EnterWindow(read); }));
}

void RailRound::EnterWindow(Read read) {
  if (const std::optional<engine::ReadWindow::Pass> pass = receiver_.window.TryEnter()) {
    read.pass = *pass;
    return FindTarget(std::move(read));
  }
  receiver_.window.Wait(read.batch->fresh, starting_->Then<engine::ReadWindow::Pass>(
                                               [this, read](const auto& pass) mutable {
                                                 read.pass = pass.value_or(read.pass);
                                                 FindTarget(std::move(read));
                                               }));
}

void RailRound::FindTarget(Read read) {
  const uint64_t size_bytes = read.wire_bytes();
  if (!setup_.ways[read.batch->rail].lands || size_bytes == 0) {
    return ReadVia(read, {spec_.segment, read.piece->offset_bytes, size_bytes});
  }
  receiver_.landing.Take(
      spec_.holder.node(), size_bytes,
      starting_->Then<Slice>([this, read = std::move(read)](const absl::StatusOr<Slice>& slot) {
        slot.ok() ? ReadVia(read, *slot) : OnPieceDone(read, slot.status());
      }));
}

void RailRound::ReadVia(const Read& read, const Slice& via) {
  const fabric::Rail& rail = *spec_.rails[read.batch->rail].rail;
  const Slice target = read.piece->In(spec_.segment);
  auto check = [gpus = deps_.gpus, port = std::weak_ptr(rail.port), base = read.base, via, target,
                expected = read.checksum] {
    absl::Status result = Check(*gpus, base, via, target, expected);
    if (absl::IsDataLoss(result) && base.segment == nullptr && via.segment->gpu() != nullptr) {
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
  const bool base_is_on_gpu = read.base.segment != nullptr && read.base.segment->gpu() != nullptr;
  const Work on_host = target.size_bytes <= engine::kTinyBytes ? Work::kBrief : Work::kCompute;
  const Work kind = base_is_on_gpu ? Work::kGpu : gpu::WorkOn(*target.segment, on_host);
  if (via.size_bytes == 0) return Offload(kind, std::move(check), std::move(checked));
  // From the transport's thread straight to a worker, while the bytes are still in the cache.
  rail.channel->Read(read.source, via,
                     [&workers = runtime(), kind, guard = lease_.guard(), check = std::move(check),
                      checked = std::move(checked)](const absl::Status& moved) mutable {
                       if (!moved.ok()) return checked(Finding::Of(moved).ToError());
                       workers.Offload(
                           kind, [check = std::move(check),
                                  checked = std::move(checked)]() mutable { checked(check()); });
                     });
}

void RailRound::OnPieceDone(const Read& read, const absl::Status& result) {
  receiver_.window.Leave(read.pass);
  if (result.ok()) {
    OnArrived(read);
  } else {
    if (absl::IsDataLoss(result)) spec_.on_piece(*read.piece, /*intact=*/false);
    read.batch->intact = false;
    deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kPiece);
    Requeue(read.piece);
    if (!read.delta_bytes || !DistrustBase(read, result)) Blame(read.batch->rail, result);
  }
  if (--read.batch->unfinished == 0) FinishBatch(*read.batch);
}

// If the fault is the rail's, or that of the target's GPU, the whole piece will show that.
bool RailRound::DistrustBase(const Read& read, const absl::Status& cause) const {
  if (absl::IsDataLoss(cause)) {
    Log(LogLevel::kWarning,
        absl::StrCat("a piece that was rebuilt from an earlier version is damaged, and will be "
                     "fetched whole; the cause is ",
                     spec_.rails[read.batch->rail].rail->port->info().name, " from node ",
                     Quote(spec_.holder.node()), ", or the memory of either node"));
  } else if (Finding::Of(cause).problem != Problem::kGpuFailed) {
    return false;
  }
  read.piece->base.reset();
  return true;
}

void RailRound::OnArrived(const Read& read) {
  if (read.delta_bytes) {
    shortened_ = true;
    receiver_.deltas.OnShortenedPiece(spec_.transport, Now());
  } else {
    receiver_.deltas.OnWholePiece(spec_.transport, read.wire_bytes(), read.batch->started, Now());
  }
  bytes_by_rail_[read.batch->rail] += read.wire_bytes();
  read.batch->arrived_bytes += read.wire_bytes();
  read.piece->checksum = read.checksum;
  read.piece->delta_bytes = read.delta_bytes;
  spec_.on_piece(*read.piece, /*intact=*/true);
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
  deps_.monitor.Send(&metrics::Monitor::OnReceived, port, batch.arrived_bytes);
  deps_.monitor.Send(
      &metrics::Monitor::OnSpan, spec_.sync,
      metrics::Span{metrics::Phase::kRead, absl::StrCat(port, " from ", spec_.holder.node()),
                    batch.started, Now(), batch.arrived_bytes});
}

void RailRound::Blame(size_t rail, const absl::Status& cause) {
  trouble_.Update(cause);
  if (Finding::Of(cause).problem == Problem::kGpuFailed) {
    hopeless_ = true;
    return;
  }
  striper_->Drop(rail);
  deps_.fabric.Send(&fabric::Fabric::OnRailFailed, spec_.holder, spec_.rails[rail].rail, cause);
}

void RailRound::Finish() {
  if (!done_.pending()) return;
  ForgetCallbacks();
  for (size_t i = 0; striper_ && i < spec_.rails.size(); ++i) {
    const double speed = shortened_ ? 0 : striper_->MeasuredSpeed(i);  // It counts whole pieces.
    deps_.fabric.Send(&fabric::Fabric::OnRailUsed, spec_.holder,
                      fabric::RailUse{spec_.rails[i].rail, bytes_by_rail_[i], speed});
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

}  // namespace rdmad::pull
