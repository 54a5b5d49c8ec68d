#include "daemon/transfer/fetch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/catalog/catalog.h"
#include "daemon/log.h"
#include "daemon/monitor/monitor.h"
#include "daemon/transfer/batches.h"

namespace rdmad {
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

Fetch::Fetch(const NodeContext& context, Spec spec, Receiver& receiver, Reply<void> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      spec_(std::move(spec)),
      holder_(HolderSource(*spec_.found, spec_.holder, spec_.pieces)),
      receiver_(receiver),
      done_(std::move(done)),
      missing_(spec_.pieces.size()) {
  for (StagedPiece* piece : spec_.pieces) piece->fetch = this;
  const wire::Member* member = spec_.found->members->Find(spec_.holder);
  if (member == nullptr) return;
  lease_ =
      std::make_shared<RemoteLease>(context, Peer::Of(*member), RemoteLease::Subject{holder_.parts},
                                    Then<void>([this](const absl::Status& why) {
                                      OnHolderLost(why);
                                      Continue();
                                    }));
  line_.set_id(spec_.line);
  if (spec_.pieces.size() > 1 || spec_.pieces.front()->piece->size_bytes > kTinyBytes) {
    JoinLine();
    return;
  }
  Use(holder_);
  late_join_ = After(kTinyFetchTime, [this] {
    if (lease_ != nullptr) JoinLine();
  });
}

void Fetch::Start(SegmentRef segment) {
  segment_ = std::move(segment);
  if (source_) Use(*source_);  // A relay is not to blame for the wait for memory.
  Continue();
}

bool Fetch::IsAheadOf(uint64_t ticket) const {
  if (leg_ != nullptr && leg_->reads_store()) return false;
  // A peer can hear of this node's place before this node does. Its wait is then a short one.
  return ticket_ ? *ticket_ < ticket : ticket != 0 && awaiting_source_ && lease_ != nullptr;
}

wire::Offers::Wait Fetch::source_wait() const {
  if (pace_ && pace_->in_trial()) return wire::Offers::FOR_ARRIVAL;
  return leg_ != nullptr ? leg_->wait() : wire::Offers::NONE;
}

std::string Fetch::DescribeWait() const {
  const wire::Process& node = leg_ != nullptr ? leg_->source().node : spec_.holder;
  return absl::StrCat("node ", Quote(node.node()), " has yet to deliver ", missing_, " of ",
                      spec_.pieces.size(), " pieces", leg_ ? leg_->DescribeTrouble() : "");
}

// ---- Reading

void Fetch::JoinLine() {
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
                 if (place.ok() && place->has_relay() && !context_.IsSelf(place->relay())) {
                   Use({Source::Kind::kRelay, place->relay()});
                 } else if (lease_ != nullptr) {
                   Use(holder_);
                 }
                 Continue();
               }));
}

void Fetch::Use(Source source) {
  source_ = std::move(source);
  pace_.reset();
  if (source_->kind == Source::Kind::kRelay && segment_ != nullptr)
    pace_.emplace(Now(), arrived_bytes_);
  ReviewWhenDue();
}

void Fetch::Continue() {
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

std::vector<StagedPiece*> Fetch::ListMissing(const Source& source) const {
  std::vector<StagedPiece*> pieces;
  std::ranges::copy_if(spec_.pieces, std::back_inserter(pieces), [&](const StagedPiece* staged) {
    return !staged->arrived() && !staged->being_read && source.MayHave(*staged->piece);
  });
  return pieces;
}

void Fetch::StartLeg(const Source& source, std::vector<StagedPiece*> pieces) {
  Leg::Spec leg = {.found = spec_.found,
                   .plan = spec_.plan,
                   .source = source,
                   .ticket = ticket_.value_or(0),
                   .segment = segment_,
                   .pieces = std::move(pieces),
                   .on_piece = std::bind_front(&Fetch::OnPieceDone, this),
                   .on_host_staging = std::bind_front(&Fetch::OnHostStaging, this)};
  if (source.kind == Source::Kind::kHolder) {
    leg.lease = lease_;
  } else if (lease_ != nullptr) {
    leg.rival = spec_.holder;
  }
  leg_ =
      std::make_unique<Leg>(context_, std::move(leg), receiver_,
                            Then<void>(std::bind_front(&Fetch::OnLegDone, this, ++legs_started_)));
}

void Fetch::OnPieceDone(const v1::Route& route, StagedPiece& piece, bool intact) {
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

void Fetch::OnHostStaging(const Finding& why) {
  if (host_staging_.empty())
    context_.monitor.Send(&Monitor::OnFallback, "host", TextOf(why.problem).code);
  host_staging_ = why.ToString();
}

void Fetch::OnLegDone(uint64_t id, const absl::Status& result) {
  if (draining_.erase(id) > 0) return Continue();
  leg_.reset();
  if (pace_ && pace_->in_trial()) {
    if (!result.ok()) {
      pace_->EndTrial(Now(), arrived_bytes_);
    } else if (missing_ > 0 && pace_->OnSample(Now(), arrived_bytes_)) {
      LeaveRelay(Unavailable("it is much slower than the holder"));
    }
    ReviewWhenDue();
  } else if (!result.ok() && source_->kind == Source::Kind::kRelay) {
    LeaveRelay(result);
  } else if (!result.ok() && lease_ != nullptr) {
    OnHolderLost(result);
  } else if (!result.ok()) {
    failure_.Update(result);
    source_.reset();
  }
  Continue();
}

void Fetch::SetLegAside() {
  if (leg_ == nullptr) return;
  leg_->Stop();
  draining_[legs_started_] = std::move(leg_);
}

// ---- Relays

void Fetch::ReviewWhenDue() {
  review_ = pace_ ? At(pace_->due(), [this] { Review(); }) : Timer();
}

void Fetch::Review() {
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
  } else if (!pace_->CouldBeBeaten(Now(), arrived_bytes_, context_.config.rate_limit)) {
    return Use(*source_);  // A trial would only take the holder's link from the head of the line.
  } else if (source_wait() != wire::Offers::FOR_RELAY || !pace_->Excuse(Now(), arrived_bytes_)) {
    SetLegAside();
    pace_->StartTrial(Now(), arrived_bytes_);
  }
  ReviewWhenDue();
  Continue();
}

void Fetch::LeaveRelay(const absl::Status& why) {
  const std::string relay = source_->node.node();
  context_.monitor.Send(&Monitor::OnRetry, Retry::kSource);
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

void Fetch::OnHolderLost(const absl::Status& why) {
  if (lease_ == nullptr) return;
  failure_ = why;
  context_.monitor.Send(&Monitor::OnRetry, Retry::kSource);
  if (leg_ != nullptr && leg_->source().kind == Source::Kind::kHolder) SetLegAside();
  lease_.reset();
  if (source_ && source_->kind == Source::Kind::kRelay) return Use(*source_);
  source_.reset();
}

void Fetch::UseNextFallback() {
  source_.reset();
  if (!fallbacks_) {
    awaiting_source_ = true;
    return context_.catalog.Send(&Catalog::Read, spec_.found->model,
                                 Then<ModelView>(std::bind_front(&Fetch::ListFallbacks, this)));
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

void Fetch::ListFallbacks(const absl::StatusOr<ModelView>& view) {
  awaiting_source_ = false;
  fallbacks_.emplace();
  const FoundVersion& found = *spec_.found;
  std::vector<Relay> relays = view.ok() ? ListRelays(*view, IdOf(found.version)) : found.relays;
  OrderRelays(relays, spec_.plan_signature, runtime());
  for (const Relay& relay : relays) fallbacks_->push_back({Source::Kind::kRelay, relay.process});
  const Members& members = view.ok() ? *view->members : *found.members;
  for (Source& replica : ListReplicas(found, members, spec_.pieces)) {
    fallbacks_->push_back(std::move(replica));
  }
  std::erase_if(*fallbacks_, [this](const Source& source) { return context_.IsSelf(source.node); });
  if (!context_.config.store.empty() &&
      (found.version.durable() || holder_is_stopping_ || members.Find(spec_.holder) == nullptr)) {
    fallbacks_->push_back({Source::Kind::kStore, spec_.holder});
  }
  Continue();
}

void Fetch::Finish(const absl::Status& result) {
  ForgetCallbacks();
  for (StagedPiece* piece : spec_.pieces) piece->fetch = nullptr;
  if (result.ok() && lease_ != nullptr) lease_->MarkComplete();
  draining_.clear();
  lease_.reset();
  done_(WithContext(result, "fetching from node " + Quote(spec_.holder.node())));
}

}  // namespace rdmad
