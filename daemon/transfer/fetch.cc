#include "daemon/transfer/fetch.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/transfer/fabric.h"
#include "daemon/transfer/supplier.h"
#include "kernels/checksum.h"

namespace rdmad {
namespace {

constexpr int kMaxFruitlessRounds = 5;
constexpr absl::Duration kPausePerRound = absl::Milliseconds(100);

// The version or its holder is gone, so trying again cannot help.
bool IsFinal(const absl::Status& error) { return absl::IsNotFound(error); }

// Ends the lease when the last reference goes, on whichever thread. Ending it under a read would
// fail that read, and with it a rail that other fetches share (ALONE).
std::shared_ptr<void> GuardLease(const NodeContext& context, const std::string& holder,
                                 uint64_t lease) {
  return {nullptr, [&context, scheduler = context.scheduler.mailbox(), holder, lease](void*) {
            scheduler->Post([&context, holder, lease] {
              wire::Request request;
              request.mutable_supply()->set_lease(lease);
              request.mutable_supply()->set_end_lease(true);
              CallPeer(context, holder, std::move(request), {});
            });
          }};
}

}  // namespace

Fetch::Fetch(const NodeContext& context, Spec spec, ReceiveCounters& counters, Reply<void> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      spec_(std::move(spec)),
      counters_(counters),
      done_(std::move(done)),
      lease_(runtime().Random()),
      lease_guard_(GuardLease(context, spec_.holder.address(), lease_)),
      queue_(spec_.pieces.begin(), spec_.pieces.end()),
      missing_(queue_.size()) {
  Heartbeat();
}

void Fetch::Start(SegmentRef segment) {
  segment_ = std::move(segment);
  if (done_.pending()) FindRail();
}

std::string Fetch::DescribeWait() const {
  return absl::StrCat("node ", Quote(node()), " has yet to deliver ", missing_, " of ",
                      spec_.pieces.size(), " pieces",
                      trouble_.ok() ? "" : absl::StrCat(" (", trouble_.message(), ")"));
}

void Fetch::Heartbeat() {
  Renew();
  heartbeat_ = After(kLeaseLifetime / 4, [this] { Heartbeat(); });
}

void Fetch::Renew() {
  Send(NewSupply(), [this](const absl::StatusOr<wire::Response>& response) {
    if (IsFinal(response.status())) Finish(response.status());
  });
}

void Fetch::FindRail() {
  context_.fabric.Send(
      &Fabric::FindRail, spec_.holder.process(), IfOk<RailRef>([this](RailRef rail) {
        const auto pin = [port = rail->port, segment = segment_] {
          return port->Register(segment);
        };
        Offload(Work::kBlocking, pin,
                Then<void>([this, rail = std::move(rail)](const absl::Status& pinned) {
                  rail_ = rail;
                  if (!pinned.ok()) BlameRail(pinned);
                  Pump();
                }));
      }));
}

void Fetch::Pump() {
  if (!done_.pending()) return;
  if (missing_ == 0) return Finish(absl::OkStatus());
  if (draining_) {
    if (batches_.empty()) Retry();
    return;
  }
  while (!queue_.empty() && batches_.size() < kBatchesInFlight) AskForBatch();
  // Batches that are still to come may be waiting for the space that these took.
  if (!finished_batches_.empty()) Renew();
}

void Fetch::AskForBatch() {
  const uint64_t batch = ++batches_started_;
  wire::Request request = NewSupply();
  wire::Supply& supply = *request.mutable_supply();
  supply.set_batch(batch);
  supply.set_port(rail_->holder_port);
  std::vector<StagedPiece*> pieces;
  for (; !queue_.empty() && pieces.size() < kPiecesPerBatch; queue_.pop_front()) {
    const Piece& piece = *pieces.emplace_back(queue_.front())->piece;
    wire::Supply::Piece& entry = *supply.add_pieces();
    entry.set_part(
        static_cast<uint32_t>(std::distance(spec_.parts.begin(), spec_.parts.find(piece.rank))));
    for (const auto& [shard, box] : piece.cuts) {
      wire::Supply::Cut& cut = *entry.add_cuts();
      cut.set_shard(shard);
      WriteBox(box, cut);
    }
  }
  batches_[batch] = pieces.size();
  Send(std::move(request), [this, batch, pieces](const absl::StatusOr<wire::Response>& response) {
    OnOffers(batch, pieces, response);
  });
}

void Fetch::OnOffers(uint64_t batch, const std::vector<StagedPiece*>& pieces,
                     const absl::StatusOr<wire::Response>& response) {
  if (IsFinal(response.status())) return Finish(response.status());
  if (!response.ok()) {
    StartDraining(response.status());
  } else if (!response->offers().port_error().empty()) {
    BlameRail(Unavailable("%s", response->offers().port_error()));
  } else if (!draining_ && std::cmp_equal(response->offers().offers_size(), pieces.size())) {
    for (int i = 0; StagedPiece * piece : pieces)
      Read(batch, piece, response->offers().offers(i++));
    return;
  }
  queue_.insert(queue_.begin(), pieces.begin(), pieces.end());
  FinishBatch(batch);
}

void Fetch::Read(uint64_t batch, StagedPiece* piece, const wire::Offers::Offer& offer) {
  const Slice target = {segment_, piece->offset_bytes, piece->piece->size_bytes};
  Reply<void> checked = Then<void>(
      [this, batch, piece](const absl::Status& result) { OnPieceDone(batch, piece, result); });
  // From the transport's thread straight to a worker, while the bytes are still in the cache.
  rail_->channel->Read(
      FromWire(offer.slice()), target,
      [&workers = runtime(), guard = lease_guard_, target, expected = offer.checksum(),
       checked = std::move(checked)](const absl::Status& read) mutable {
        if (!read.ok()) return checked(read);
        workers.Offload(Work::kCompute, [target, expected, checked = std::move(checked)]() mutable {
          checked(Checksum(target.bytes()) == expected
                      ? absl::OkStatus()
                      : DataLoss("a piece failed its checksum, and was not installed"));
        });
      });
}

void Fetch::OnPieceDone(uint64_t batch, StagedPiece* piece, const absl::Status& result) {
  if (result.ok()) {
    piece->transport = rail_->transport;
    if (!routes_.contains(rail_->transport))
      routes_[rail_->transport] = DescribeRoute(node(), *rail_);
    counters_.bytes += piece->piece->size_bytes;
    --missing_;
    fruitless_rounds_ = 0;
  } else {
    if (absl::IsDataLoss(result)) ++counters_.checksum_failures;
    queue_.push_back(piece);
    BlameRail(result);
  }
  if (--batches_.at(batch) == 0) FinishBatch(batch);
}

void Fetch::FinishBatch(uint64_t batch) {
  batches_.erase(batch);
  finished_batches_.push_back(batch);
  Pump();
}

void Fetch::BlameRail(const absl::Status& cause) {
  // The reads that this aborts must not be counted as bad checksums themselves.
  context_.fabric.Send(&Fabric::OnRailFailed, spec_.holder.process(), rail_,
                       Unavailable("%s", cause.message()));
  StartDraining(WithContext(cause, "over " + rail_->transport));
}

void Fetch::StartDraining(const absl::Status& cause) {
  if (!std::exchange(draining_, true)) trouble_ = cause;
}

// No rail was found.
void Fetch::OnError(const absl::Status& error) {
  if (IsFinal(error)) return Finish(error);
  trouble_ = error;
  Retry();
}

void Fetch::Retry() {
  rail_.reset();
  draining_ = false;
  if (++fruitless_rounds_ > kMaxFruitlessRounds) {
    return Finish(absl::IsDataLoss(trouble_) ? trouble_ : Unavailable("%s", trouble_.message()));
  }
  pause_ = After((fruitless_rounds_ - 1) * kPausePerRound, [this] { FindRail(); });
}

void Fetch::Finish(const absl::Status& result) {
  lease_guard_.reset();
  ForgetCallbacks();
  rail_.reset();
  done_(WithContext(result, "fetching from node " + Quote(node())));
}

// Every request names the parts, so that whichever arrives first can take the lease.
wire::Request Fetch::NewSupply() {
  wire::Request request;
  wire::Supply& supply = *request.mutable_supply();
  supply.set_lease(lease_);
  for (const auto& [rank, part] : spec_.parts) supply.add_parts(part);
  for (const uint64_t batch : std::exchange(finished_batches_, {})) supply.add_finished(batch);
  return request;
}

void Fetch::Send(wire::Request request, Reply<wire::Response>::Callback handler) {
  auto on_response = [this, finished = request.supply().finished(), handler = std::move(handler)](
                         absl::StatusOr<wire::Response> response) mutable {
    if (!response.ok())
      finished_batches_.insert(finished_batches_.end(), finished.begin(), finished.end());
    std::move(handler)(std::move(response));
  };
  CallPeer(context_, spec_.holder.address(), std::move(request),
           Then<wire::Response>(std::move(on_response)));
}

}  // namespace rdmad
