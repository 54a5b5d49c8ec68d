#include "daemon/pull/peer_fetch.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/engine/tuning.h"
#include "daemon/metrics/monitor.h"
#include "daemon/parts/versions.h"

namespace rdmad::pull {
namespace {

constexpr int kMaxRelaysTried = 4;  // Then the holder itself is read.

// A fetch of one tiny piece skips the relay line, since joining would cost the holder more than
// sending the piece, and the stream takes its own lease. If the fetch lasts longer than this, it
// joins after all, to hold a lease while it waits.
constexpr absl::Duration kTinyFetchTime = absl::Milliseconds(5);

void KeepFirst(std::vector<engine::StagedPiece*>& pieces, uint64_t size_bytes) {
  size_t count = 0;
  for (uint64_t kept = 0; count < pieces.size() && (count == 0 || kept < size_bytes); ++count) {
    kept += pieces[count]->piece->size_bytes;
  }
  pieces.resize(count);
}

// The weight is the fetch's size, so that no large fetch is left to finish alone. But if all
// fetches ended at once, they would queue for the control thread. So each size is multiplied by a
// factor from 1 to 2, which is taken from a piece's ID and so is the same on every node.
uint64_t WeightOf(const std::vector<engine::StagedPiece*>& pieces) {
  uint64_t bytes = 0;
  for (const engine::StagedPiece* staged : pieces) bytes += staged->piece->size_bytes;
  return bytes + (absl::Uint128Low64(pieces.front()->piece->id) % (bytes + 1));
}

}  // namespace

PeerFetch::PeerFetch(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      spec_(std::move(spec)),
      holder_(HolderSource(*spec_.found, spec_.holder, spec_.pieces)),
      receiver_(receiver),
      done_(std::move(done)),
      feed_(spec_.table->AddFeed()),
      missing_(spec_.pieces.size()) {
  feed_.weight = WeightOf(spec_.pieces) * (spec_.is_urgent ? engine::kWeightOfAwaited : 1);
  for (engine::StagedPiece* piece : spec_.pieces) piece->feed = &feed_;
  const wire::Member* member = spec_.found->members->Find(spec_.holder);
  if (member == nullptr) return;
  const auto parts = std::views::values(holder_.parts);
  lease_ = std::make_unique<RemoteLease>(mailbox(), deps.peers, rpc::Peer::Of(*member),
                                         std::vector(parts.begin(), parts.end()),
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

void PeerFetch::Start(memory::BufferRef buffer) {
  buffer_ = std::move(buffer);
  idle_.Cancel();
  if (lease_ != nullptr) lease_->SetIdle(false);
  if (source_) Use(*source_);  // Restart the relay's clock after the wait for memory.
  Continue();
}

std::string PeerFetch::DescribeWait() const {
  const wire::Process& node = read_ != nullptr ? read_->source().node : spec_.holder;
  const auto arrived = std::ranges::count_if(spec_.pieces, &engine::StagedPiece::arrived);
  return absl::StrCat("node ", Quote(node.node()), " has yet to deliver ",
                      std::ssize(spec_.pieces) - arrived, " of ", spec_.pieces.size(), " pieces",
                      read_ ? read_->DescribeTrouble() : "");
}

// ---- What downstream readers see

void PeerFetch::Publish() {
  // A peer can be sent to this node before this node learns its ticket. Ticket 0 lets that peer
  // wait, which it does only briefly.
  const bool is_joining = awaiting_source_ && lease_ != nullptr;
  feed_.ticket = reads_store_ || !done_.pending()
                     ? engine::Feed::kNobody
                     : ticket_.value_or(is_joining ? 0 : engine::Feed::kNobody);
  // During a trial of the holder, downstream readers must not take this node for slow.
  absl::Time until = read_ != nullptr ? wait_lapses_ : absl::UnixEpoch();
  if (pace_ && pace_->in_trial()) until = pace_->due();
  feed_.held_up_until = absl::ToUnixNanos(until);
}

void PeerFetch::OnWait(wire::Offers::Wait wait) {
  wait_ = wait;
  wait_lapses_ = Now() + (2 * engine::kOfferPatience);
  Publish();
}

wire::Offers::Wait PeerFetch::SourceWait() const {
  return read_ != nullptr && Now() < wait_lapses_ ? wait_ : wire::Offers::NONE;
}

// ---- Reading

void PeerFetch::JoinLine() {
  awaiting_source_ = !source_;
  Publish();
  lease_->Join(line_, Then<wire::Place>([this, was_awaited = awaiting_source_](const auto& place) {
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
  if (source_->kind == PieceSource::Kind::kRelay && buffer_ != nullptr)
    pace_.emplace(Now(), feed_.arrived_bytes);
  ReviewWhenDue();
}

void PeerFetch::Continue() {
  Publish();
  if (!done_.pending() || read_ != nullptr) return;
  if (missing_ == 0) return Finish(absl::OkStatus());
  if (awaiting_source_) return;
  if (!source_) return UseNextFallback();
  if (buffer_ == nullptr) return;

  const bool is_sample = pace_ && pace_->in_trial();
  std::vector<engine::StagedPiece*> pieces = ListMissing(*source_);
  if (is_sample) KeepFirst(pieces, pace_->sample_bytes());
  if (!pieces.empty()) return StartRead(is_sample ? holder_ : *source_, std::move(pieces));
  if (draining_.empty()) UseNextFallback();  // A replica may serve only some of the ranks.
}

std::vector<engine::StagedPiece*> PeerFetch::ListMissing(const PieceSource& source) const {
  std::vector<engine::StagedPiece*> pieces;
  std::ranges::copy_if(spec_.pieces, std::back_inserter(pieces),
                       [&](const engine::StagedPiece* staged) {
                         return staged->state == engine::StagedPiece::State::kMissing &&
                                source.MayHave(*staged->piece);
                       });
  return pieces;
}

void PeerFetch::StartRead(const PieceSource& source, std::vector<engine::StagedPiece*> pieces) {
  const bool is_leased = source.kind == PieceSource::Kind::kHolder && lease_ != nullptr;
  const auto on_route = [this, is_leased](const std::string& address, bool is_store) {
    if (is_leased && lease_ != nullptr && !is_store) lease_->MoveTo(address);
    reads_store_ = is_store;
    Publish();
  };
  SourceRead::Spec read = {.found = spec_.found,
                           .base = spec_.base,
                           .source = source,
                           .lease = is_leased ? lease_->id() : 0,
                           .ticket = ticket_.value_or(0),
                           .table = spec_.table,
                           .buffer = buffer_,
                           .pieces = std::move(pieces),
                           .on_route = on_route,
                           .on_arrived = std::bind_front(&PeerFetch::OnArrived, this),
                           .on_host_staging = std::bind_front(&PeerFetch::OnHostStaging, this),
                           .on_wait = std::bind_front(&PeerFetch::OnWait, this)};
  if (!is_leased && lease_ != nullptr) read.rival = spec_.holder;
  wait_lapses_ = absl::UnixEpoch();
  read_ = std::make_unique<SourceRead>(
      deps_, std::move(read), receiver_,
      Then<void>(std::bind_front(&PeerFetch::OnReadDone, this, ++reads_started_)));
}

void PeerFetch::OnArrived(const v1::Route& route, const std::vector<engine::StagedPiece*>& pieces) {
  for (engine::StagedPiece* piece : pieces) piece->transport = route.transport();
  routes_.try_emplace({route.node(), route.transport()}, route);
  missing_ -= pieces.size();
}

void PeerFetch::OnHostStaging(const Finding& why) {
  if (!host_staging_ && !IsPlanned(why))
    deps_.monitor.Send(&metrics::Monitor::OnFallback, "host", TextOf(why.problem).code);
  NoteReason(host_staging_, why);
}

void PeerFetch::OnReadDone(uint64_t id, const absl::Status& result) {
  if (draining_.erase(id) > 0) return Continue();
  read_.reset();
  if (pace_ && pace_->in_trial()) {
    if (!result.ok()) {
      pace_->EndTrial(Now(), feed_.arrived_bytes);
    } else if (missing_ > 0 && pace_->OnSample(Now(), feed_.arrived_bytes)) {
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

void PeerFetch::SetReadAside() {
  if (read_ == nullptr) return;
  read_->Stop();
  draining_[reads_started_] = std::move(read_);
}

// ---- Relays

void PeerFetch::ReviewWhenDue() {
  review_ = pace_ ? At(pace_->due(), [this] { Review(); }) : Timer();
}

void PeerFetch::Review() {
  if (lease_ == nullptr) {
    // With no holder to compare it with, a stalled relay just moves to the back of the fallbacks.
    if (!pace_->IsStalled(feed_.arrived_bytes) || SourceWait() != wire::Offers::NONE ||
        (fallbacks_ && fallbacks_->empty())) {
      return Use(*source_);
    }
    if (fallbacks_) fallbacks_->push_back(*source_);
    LeaveRelay(Unavailable("it has stalled"));
  } else if (pace_->in_trial() && read_ == nullptr) {
    LeaveRelay(Unavailable("its reads do not finish"));
  } else if (pace_->in_trial()) {
    SetReadAside();
    pace_->EndTrial(Now(), feed_.arrived_bytes);
  } else if (!pace_->CouldBeBeaten(Now(), feed_.arrived_bytes, deps_.rate_limit)) {
    return Use(*source_);  // A trial would only take bandwidth from the holder's first reader.
  } else if (SourceWait() != wire::Offers::FOR_RELAY ||
             !pace_->Excuse(Now(), feed_.arrived_bytes)) {
    SetReadAside();
    pace_->StartTrial(Now(), feed_.arrived_bytes);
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
  SetReadAside();
  for (const auto& [id, read] : draining_) {
    if (read->source().node.node() == relay) read->Hurry();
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
  if (read_ != nullptr && read_->source().kind == PieceSource::Kind::kHolder) SetReadAside();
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
  if (!draining_.empty()) return;  // They may still bring all that is missing.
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
  feed_.ticket = engine::Feed::kNobody;
  if (result.ok() && lease_ != nullptr) lease_->MarkComplete();
  draining_.clear();
  lease_.reset();
  done_(WithContext(result, "fetching from node " + Quote(spec_.holder.node())));
}

}  // namespace rdmad::pull
