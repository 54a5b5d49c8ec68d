#include "daemon/pull/peer_fetch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/engine/batches.h"
#include "daemon/metrics/monitor.h"
#include "daemon/parts/versions.h"

namespace rdmad::pull {
namespace {

constexpr int kMaxRelaysTried = 4;  // Then the holder itself is read.

// A place in a line would cost the holder more than one tiny piece does, and the request for the
// piece takes the lease. Only if that is held up does the fetch join, for its lease's sake.
constexpr absl::Duration kTinyFetchTime = absl::Milliseconds(5);

void KeepFirst(std::vector<StagedPiece*>& pieces, uint64_t size_bytes) {
  size_t count = 0;
  for (uint64_t kept = 0; count < pieces.size() && (count == 0 || kept < size_bytes); ++count) {
    kept += pieces[count]->piece->size_bytes;
  }
  pieces.resize(count);
}

}  // namespace

PeerFetch::PeerFetch(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      spec_(std::move(spec)),
      holder_(HolderSource(*spec_.found, spec_.holder, spec_.pieces)),
      receiver_(receiver),
      done_(std::move(done)),
      missing_(spec_.pieces.size()) {
  for (StagedPiece* piece : spec_.pieces) piece->fetch = this;
  const wire::Member* member = spec_.found->members->Find(spec_.holder);
  if (member == nullptr) return;
  lease_ = std::make_shared<RemoteLease>(deps, rpc::Peer::Of(*member),
                                         RemoteLease::Subject{holder_.parts},
                                         Then<void>([this](const absl::Status& why) {
                                           OnHolderLost(why);
                                           Continue();
                                         }));
  idle_ = After(parts::kIdleAfter, [this] {
    if (lease_ != nullptr) lease_->SetIdle(true);
  });
  line_.set_id(spec_.line);
  if (spec_.pieces.size() > 1 || spec_.pieces.front()->piece->size_bytes > engine::kTinyBytes) {
    JoinLine();
    return;
  }
  Use(holder_);
  late_join_ = After(kTinyFetchTime, [this] {
    if (lease_ != nullptr) JoinLine();
  });
}

void PeerFetch::Start(SegmentRef segment) {
  segment_ = std::move(segment);
  idle_.Cancel();
  if (lease_ != nullptr) lease_->SetIdle(false);
  if (source_) Use(*source_);  // A relay is not to blame for the wait for memory.
  Continue();
}

bool PeerFetch::IsAheadOf(uint64_t ticket) const {
  if (leg_ != nullptr && leg_->reads_store()) return false;
  // A peer can hear of this node's place before this node does. Its wait is then a short one.
  return ticket_ ? *ticket_ < ticket : ticket != 0 && awaiting_source_ && lease_ != nullptr;
}

wire::Offers::Wait PeerFetch::source_wait() const {
  if (pace_ && pace_->in_trial()) return wire::Offers::FOR_ARRIVAL;
  return leg_ != nullptr ? leg_->wait() : wire::Offers::NONE;
}

std::string PeerFetch::DescribeWait() const {
  const wire::Process& node = leg_ != nullptr ? leg_->source().node : spec_.holder;
  return absl::StrCat("node ", Quote(node.node()), " has yet to deliver ", missing_, " of ",
                      spec_.pieces.size(), " pieces", leg_ ? leg_->DescribeTrouble() : "");
}

// ---- Reading

void PeerFetch::JoinLine() {
  awaiting_source_ = !source_;
  lease_->Join(line_,
               Then<wire::Offers::Place>([this, was_awaited = awaiting_source_](const auto& place) {
                 if (was_awaited) awaiting_source_ = false;
                 if (absl::IsAborted(place.status())) {
                   holder_is_stopping_ = true;
                   OnHolderLost(Unavailable("%s", place.status().message()));
                 }
                 if (place.ok()) ticket_ = place->ticket();
                 if (!was_awaited) return Continue();
                 if (place.ok() && place->has_relay() && !deps_.IsSelf(place->relay())) {
                   Use({PieceSource::Kind::kRelay, place->relay()});
                 } else if (lease_ != nullptr) {
                   Use(holder_);
                 }
                 Continue();
               }));
}

void PeerFetch::Use(PieceSource source) {
  source_ = std::move(source);
  pace_.reset();
  if (source_->kind == PieceSource::Kind::kRelay && segment_ != nullptr)
    pace_.emplace(Now(), arrived_bytes_);
  ReviewWhenDue();
}

void PeerFetch::Continue() {
  if (!done_.pending() || leg_ != nullptr) return;
  if (missing_ == 0) return Finish(absl::OkStatus());
  if (awaiting_source_) return;
  if (!source_) return UseNextFallback();
  if (segment_ == nullptr) return;

  const bool is_sample = pace_ && pace_->in_trial();
  std::vector<StagedPiece*> pieces = ListMissing(*source_);
  if (is_sample) KeepFirst(pieces, pace_->sample_bytes());
  if (!pieces.empty()) return StartLeg(is_sample ? holder_ : *source_, std::move(pieces));
  if (draining_.empty()) UseNextFallback();  // A replica may serve only some of the ranks.
}

std::vector<StagedPiece*> PeerFetch::ListMissing(const PieceSource& source) const {
  std::vector<StagedPiece*> pieces;
  std::ranges::copy_if(spec_.pieces, std::back_inserter(pieces), [&](const StagedPiece* staged) {
    return !staged->arrived() && !staged->being_read && source.MayHave(*staged->piece);
  });
  return pieces;
}

void PeerFetch::StartLeg(const PieceSource& source, std::vector<StagedPiece*> pieces) {
  Leg::Spec leg = {.found = spec_.found,
                   .plan = spec_.plan,
                   .source = source,
                   .ticket = ticket_.value_or(0),
                   .segment = segment_,
                   .pieces = std::move(pieces),
                   .on_piece = std::bind_front(&PeerFetch::OnPieceDone, this),
                   .on_host_staging = std::bind_front(&PeerFetch::OnHostStaging, this)};
  if (source.kind == PieceSource::Kind::kHolder) {
    leg.lease = lease_;
  } else if (lease_ != nullptr) {
    leg.rival = spec_.holder;
  }
  leg_ = std::make_unique<Leg>(
      deps_, std::move(leg), receiver_,
      Then<void>(std::bind_front(&PeerFetch::OnLegDone, this, ++legs_started_)));
}

void PeerFetch::OnPieceDone(const v1::Route& route, StagedPiece& piece, bool intact) {
  if (!intact) {
    ++receiver_.checksum_failures;
    return;
  }
  piece.transport = route.transport();
  piece.fetch = nullptr;
  routes_.try_emplace({route.node(), route.transport()}, route);
  receiver_.bytes += piece.wire_bytes();
  arrived_bytes_ += piece.piece->size_bytes;
  --missing_;
  spec_.on_arrived(piece);
}

void PeerFetch::OnHostStaging(const Finding& why) {
  if (host_staging_.empty())
    deps_.monitor.Send(&metrics::Monitor::OnFallback, "host", TextOf(why.problem).code);
  host_staging_ = why.ToString();
}

void PeerFetch::OnLegDone(uint64_t id, const absl::Status& result) {
  if (draining_.erase(id) > 0) return Continue();
  leg_.reset();
  if (pace_ && pace_->in_trial()) {
    if (!result.ok()) {
      pace_->EndTrial(Now(), arrived_bytes_);
    } else if (missing_ > 0 && pace_->OnSample(Now(), arrived_bytes_)) {
      LeaveRelay(Unavailable("it is much slower than the holder"));
    }
    ReviewWhenDue();
  } else if (!result.ok() && source_->kind == PieceSource::Kind::kRelay) {
    LeaveRelay(result);
  } else if (!result.ok() && lease_ != nullptr) {
    OnHolderLost(result);
  } else if (!result.ok()) {
    failure_.Update(result);
    source_.reset();
  }
  Continue();
}

void PeerFetch::SetLegAside() {
  if (leg_ == nullptr) return;
  leg_->Stop();
  draining_[legs_started_] = std::move(leg_);
}

// ---- Relays

void PeerFetch::ReviewWhenDue() {
  review_ = pace_ ? At(pace_->due(), [this] { Review(); }) : Timer();
}

void PeerFetch::Review() {
  if (lease_ == nullptr) {
    // With no holder to compare it with, a relay that brings nothing only lets the others go first.
    if (!pace_->IsStalled(arrived_bytes_) || source_wait() != wire::Offers::NONE ||
        (fallbacks_ && fallbacks_->empty())) {
      return Use(*source_);
    }
    if (fallbacks_) fallbacks_->push_back(*source_);
    LeaveRelay(Unavailable("it has stalled"));
  } else if (pace_->in_trial() && leg_ == nullptr) {
    LeaveRelay(Unavailable("its reads do not finish"));
  } else if (pace_->in_trial()) {
    SetLegAside();
    pace_->EndTrial(Now(), arrived_bytes_);
  } else if (!pace_->CouldBeBeaten(Now(), arrived_bytes_, deps_.rate_limit)) {
    return Use(*source_);  // A trial would only take the holder's link from the head of the line.
  } else if (source_wait() != wire::Offers::FOR_RELAY || !pace_->Excuse(Now(), arrived_bytes_)) {
    SetLegAside();
    pace_->StartTrial(Now(), arrived_bytes_);
  }
  ReviewWhenDue();
  Continue();
}

void PeerFetch::LeaveRelay(const absl::Status& why) {
  const std::string relay = source_->node.node();
  deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kSource);
  Log(absl::IsNotFound(why) ? LogLevel::kDebug : LogLevel::kInfo,
      absl::StrCat("no longer reading ", spec_.found->Describe(), " from node ", Quote(relay), ": ",
                   why.message()));
  SetLegAside();
  for (const auto& [id, leg] : draining_) {
    if (leg->source().node.node() == relay) leg->Hurry();
  }
  source_.reset();
  pace_.reset();
  review_.Cancel();
  if (lease_ == nullptr) return;
  line_.add_avoid(relay);
  line_.avoid_size() < kMaxRelaysTried ? JoinLine() : Use(holder_);
}

// ---- Without the holder

void PeerFetch::OnHolderLost(const absl::Status& why) {
  if (lease_ == nullptr) return;
  failure_ = why;
  deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kSource);
  if (leg_ != nullptr && leg_->source().kind == PieceSource::Kind::kHolder) SetLegAside();
  lease_.reset();
  if (source_ && source_->kind == PieceSource::Kind::kRelay) return Use(*source_);
  source_.reset();
}

void PeerFetch::UseNextFallback() {
  source_.reset();
  if (!fallbacks_) {
    awaiting_source_ = true;
    return deps_.catalog.Send(
        &catalog::Catalog::ReadHoldings, spec_.found->model,
        Then<catalog::ModelView>(std::bind_front(&PeerFetch::ListFallbacks, this)));
  }
  if (!fallbacks_->empty()) {
    Use(std::move(fallbacks_->front()));
    fallbacks_->pop_front();
    return Continue();
  }
  if (!draining_.empty()) return;  // What those bring may be all that is missing.
  failure_.Update(NotFound("%s", spec_.found->Lost(spec_.holder).message()));
  Finish(failure_);
}

void PeerFetch::ListFallbacks(const absl::StatusOr<catalog::ModelView>& view) {
  awaiting_source_ = false;
  fallbacks_.emplace();
  const FoundVersion& found = *spec_.found;
  std::vector<Relay> relays =
      view.ok() ? ListRelays(*view, catalog::IdOf(found.version)) : found.relays;
  OrderRelays(relays, spec_.plan_signature, runtime());
  for (const Relay& relay : relays)
    fallbacks_->push_back({PieceSource::Kind::kRelay, relay.process});
  const catalog::Members& members = view.ok() ? *view->members : *found.members;
  for (PieceSource& replica : ListReplicas(found, members, spec_.pieces)) {
    fallbacks_->push_back(std::move(replica));
  }
  std::erase_if(*fallbacks_,
                [this](const PieceSource& source) { return deps_.IsSelf(source.node); });
  if (!deps_.store.empty() &&
      (found.version.durable() || holder_is_stopping_ || members.Find(spec_.holder) == nullptr)) {
    fallbacks_->push_back({PieceSource::Kind::kStore, spec_.holder});
  }
  Continue();
}

void PeerFetch::Finish(const absl::Status& result) {
  ForgetCallbacks();
  for (StagedPiece* piece : spec_.pieces) piece->fetch = nullptr;
  if (result.ok() && lease_ != nullptr) lease_->MarkComplete();
  draining_.clear();
  lease_.reset();
  done_(WithContext(result, "fetching from node " + Quote(spec_.holder.node())));
}

}  // namespace rdmad::pull
