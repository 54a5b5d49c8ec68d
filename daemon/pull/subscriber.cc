#include "daemon/pull/subscriber.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/catalog.h"

namespace rdmad::pull {
namespace {

// A failed stage is retried with exponential back-off between these bounds.
constexpr absl::Duration kFirstPause = absl::Seconds(1);
constexpr absl::Duration kLongestPause = absl::Seconds(30);

// How long a reader waits for a newer version that is on its way, so that it pauses for one install
// instead of two.
constexpr absl::Duration kLinger = absl::Milliseconds(100);

// How long even a non-blocking poll waits for the group to choose a version that is ready.
constexpr absl::Duration kChoicePatience = absl::Seconds(1);

// How long joining may wait for the catalog. After a daemon restart, a client joins again from
// within a poll, which must not hang.
constexpr absl::Duration kJoinPatience = absl::Seconds(2);
// How long a daemon that is stopping gives a subscriber to take what has arrived.
constexpr absl::Duration kClaimPatience = absl::Seconds(5);

template <typename Function, typename... Args>
auto Infallible(const Function& change, const Args&... args) {
  return [=](wire::Group& group) {
    change(group, args...);
    return absl::OkStatus();
  };
}

// A group that every rank has left counts as removed, so the catalog eventually forgets it
// (BOUNDED).
catalog::Catalog::Change OfGroup(std::function<absl::Status(wire::Group&)> change,
                                 uint64_t now_micros) {
  return [inner = std::move(change), now_micros](wire::Model& record) {
    const absl::Status changed = inner(*record.mutable_group());
    record.group().members().empty() ? catalog::Reset(record, now_micros)
                                     : record.clear_removed_through();
    return changed;
  };
}

}  // namespace

std::string SubscriptionSpec::Describe() const {
  return absl::StrCat("model ", Quote(key.model),
                      key.group.empty() ? "" : " in group " + Quote(key.group));
}

Subscriber::Subscriber(const Dependencies& deps, std::set<uint64_t>& live, SubscriptionSpec spec,
                       StartStage start_stage, Reply<void> joined)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      live_(live),
      spec_(std::move(spec)),
      start_stage_(std::move(start_stage)),
      id_(runtime().Random()),
      joined_(std::move(joined)),
      waiter_(*this, [this] { return TakeNews(); }) {
  live_.insert(id_);
  if (spec_.rank == 0) {
    counter_.emplace(deps, id_, std::bind_front(&Subscriber::group, this), [this] { Review(); });
    if (spec_.size > 1) counter_->FollowOthers(spec_.key);
  }
  join_timer_ = After(kJoinPatience, [this] { joined_(absl::OkStatus()); });
  Watch();
}

Subscriber::~Subscriber() {
  live_.erase(id_);
  if (!grouped()) return;
  if (!counter_)
    deps_.catalog.Send(&catalog::Catalog::SetVote, catalog::VoteKey{spec_.key, id_}, "");
  // The rank stays taken until this update succeeds, so its deadline outlasts any outage.
  deps_.catalog.Send(&catalog::Catalog::Update, spec_.key,
                     OfGroup(Infallible(catalog::Leave, id_), deps_.clock.NowMicros()),
                     Now() + kMaxTimeout, Reply<catalog::ModelRecord>());
}

void Subscriber::Next(absl::Duration wait, Reply<v1::NextUpdateResponse> reply) {
  if (view_.members == nullptr) return waiter_.Park(wait, std::move(reply));
  const bool choosing = MayTakeReady() && (!grouped() || view_.catalog.ok());
  waiter_.Park(choosing ? std::max(wait, kChoicePatience) : wait, std::move(reply));
  choose_by_.reset();
  Review();
}

std::unique_ptr<PullRequest> Subscriber::Claim(uint64_t stage) {
  if (Offer() == nullptr || Offer()->numbered.id != stage) return nullptr;
  auto claimed = held_.extract(group().chosen().id());
  Review();
  return std::move(claimed.mapped().numbered.stage);
}

void Subscriber::Report(metrics::StatusReport& report) const {
  for (const auto& [round, held] : held_) {
    if (Now() < held.ended + kClaimPatience && held.numbered.stage != nullptr)
      held.numbered.stage->Report(report);
  }
}

std::string Subscriber::Warning() const { return newest_.ok() ? newest_->warning : ""; }

// Passes over lost versions only while their holders are gone, since the holders may come back.
VersionQuery Subscriber::QueryNewest() const {
  VersionQuery query = spec_.newest;
  const auto is_gone = std::bind_front(&catalog::Members::IsGone, view_.members.get());
  for (const uint64_t id : group().lost()) {
    const wire::Version* version = catalog::FindVersion(model(), catalog::VersionId{id});
    if (version != nullptr && std::ranges::any_of(version->holders(), is_gone)) {
      query.PassOver(*version, Unavailable("it was lost with its holder"));
    }
  }
  return query;
}

// The version to target in place of a lost one. Null unless it is newer than what the group has
// staged.
const wire::Version* Subscriber::FindFallback(catalog::VersionId lost) const {
  VersionQuery query = QueryNewest();
  query.lost.push_back(lost);
  const wire::Version* older = ChooseVersion(view_, query).value_or(VersionChoice()).version;
  // A subscriber with no group also never goes behind what it installed before its daemon
  // restarted.
  const uint64_t installed = grouped() ? 0 : spec_.newest.history.installed().sequence();
  if (older == nullptr || older->sequence() < installed) return nullptr;
  return older->sequence() > group().staged_sequence() ? older : nullptr;
}

// The ready version may belong to an earlier job by now, and must then not be taken (CURRENT).
bool Subscriber::MayTakeReady() const {
  if (!catalog::MayChoose(group()) || view_.awaits_ranks || !newest_.ok()) return false;
  if (model().versions().empty()) return true;
  const wire::Version* newest = newest_->version;
  return (newest != nullptr ? *newest : *model().versions().rbegin()).run() ==
         group().ready().run();
}

const Subscriber::Held* Subscriber::FindHeld(const wire::Group::Round& round) const {
  const auto found = held_.find(round.id());
  return found == held_.end() ? nullptr : &found->second;
}

const Subscriber::Held* Subscriber::Offer() const {
  return view_.members == nullptr ? nullptr : FindHeld(group().chosen());
}

// For its own subscriptions, this node trusts `live_` over the catalog, which may have missed a
// departure.
bool Subscriber::IsGone(const wire::Group::Member& member) const {
  if (member.node().node() == deps_.self.node()) return !live_.contains(member.subscription());
  return view_.members->HasLeft(member.node());
}

const wire::Group::Member* Subscriber::FindGone() const {
  const auto found =
      std::ranges::find_if(group().members(), std::bind_front(&Subscriber::IsGone, this));
  return found == group().members().end() ? nullptr : &*found;
}

// ---- Following the records

void Subscriber::Watch() {
  deps_.catalog.Send(&catalog::Catalog::Inquire, spec_.key,
                     Then<catalog::ModelView>(std::bind_front(&Subscriber::OnView, this)));
}

void Subscriber::OnView(absl::StatusOr<catalog::ModelView> view) {
  if (!view.ok()) {  // The catalog actor restarted.
    vote_.Clear();
    watch_timer_ = After(kFirstPause, [this] { Watch(); });
    return;
  }
  view_ = *std::move(view);
  informed_ = informed_ || view_.confirmed;
  // Wait for a change if one will come, as it does when a catalog settles. Otherwise poll.
  if (informed_ || (view_.catalog.ok() && !view_.members->settled)) {
    deps_.catalog.Send(&catalog::Catalog::NextChange, spec_.key, view_.serial,
                       Then<catalog::ModelView>(std::bind_front(&Subscriber::OnView, this)));
  } else {
    watch_timer_ = After(kFirstPause, [this] { Watch(); });
  }
  Review();
}

// Everything follows from the record as it is now, so a missed or repeated view does no harm.
void Subscriber::Review() {
  newest_ = ChooseVersion(view_, QueryNewest());
  const bool is_member = IsMember();
  std::erase_if(held_, [&](const auto& entry) {
    const uint64_t round = entry.first;
    return !is_member || (round != group().target().id() && round != group().ready().id() &&
                          round != group().chosen().id());
  });
  if (is_member) {
    joined_(absl::OkStatus());
    if (group().has_target() && FindHeld(group().target()) == nullptr) StageTarget();
    Vote();
  }
  // Taking what is ready comes before a failure, since it may free the memory that was lacking.
  if (Offer() != nullptr || (failure_untold_ && !MayTakeReady()) || !newest_.ok() ||
      (!Warning().empty() && told_warning_.empty())) {
    waiter_.Answer();
  }
  if (changing_) return;
  if (Change change = NeededChange()) Apply(std::move(change));
}

void Subscriber::Vote() {
  wire::Vote vote = vote_;
  const Held* target = FindHeld(group().target());
  if (target != nullptr && target->result && target->result->ok()) {
    vote.set_staged(group().target().id());
  }
  if (group().has_chosen() && Offer() == nullptr) vote.set_taken(group().chosen().id());
  if (vote.staged() == vote_.staged() && vote.taken() == vote_.taken()) return;
  vote_ = vote;
  if (counter_) return counter_->SetOwn(vote);
  deps_.catalog.Send(&catalog::Catalog::SetVote, catalog::VoteKey{spec_.key, id_},
                     vote.SerializeAsString());
}

Subscriber::Change Subscriber::JoinChange() const {
  // Wait until the view can tell which members are gone.
  if (grouped() && (!view_.members->settled || !informed_)) return nullptr;
  wire::Group::Member member;
  member.set_rank(spec_.rank);
  member.set_subscription(id_);
  *member.mutable_node() = deps_.self;
  std::set<uint64_t> gone;
  for (const wire::Group::Member& other : group().members()) {
    if (IsGone(other)) gone.insert(other.subscription());
  }
  return [member, size = spec_.size, run = spec_.newest.run, gone](wire::Group& joined) {
    return catalog::Join(joined, member, size, run, gone);
  };
}

Subscriber::Change Subscriber::NeededChange() {
  if (!IsMember()) return JoinChange();
  if (view_.awaits_ranks || !informed_) return nullptr;
  if (Change step = NeededStep()) return step;
  const VoteCounter::Change note = counter_ ? counter_->NoteOfLateRanks() : nullptr;
  return note ? Change(Infallible(note)) : nullptr;
}

// The next change that moves the group towards its next version, or away from a version that it
// cannot have. Null if there is none.
Subscriber::Change Subscriber::NeededStep() {
  const wire::Group& record = group();
  if (const auto end = counter_ ? counter_->EndOfChoice() : nullptr) return Infallible(end);

  if (record.members_size() != record.size()) return nullptr;  // An incomplete group has no target.

  // A rank that seems gone keeps its place and what it is owed, since it may only be cut off.
  if (model().versions().empty() || !newest_.ok() || FindGone() != nullptr) {
    if (!record.has_target() && !record.has_ready()) return nullptr;
    return Infallible(catalog::Retract, record.rounds());
  }
  const wire::Version* newest = newest_->version;  // Null while this rank waits for a run.
  if (const auto end = counter_ ? counter_->EndOfStaging() : nullptr) return Infallible(end);
  if (const Held* target = FindHeld(record.target());
      target != nullptr && target->result && !target->result->ok()) {
    const uint64_t round = record.target().id();
    const catalog::VersionId failed{record.last_target()};
    if (newest != nullptr && catalog::IdOf(*newest) != failed)
      return Infallible(catalog::DropTarget, round);
    if (target->numbered.stage->lost() && FindFallback(failed) != nullptr) {
      return Infallible(catalog::PassOverTarget, round);
    }
  }
  if (IsTimeToChoose()) return Infallible(catalog::Choose);
  if (newest == nullptr || !catalog::MayAimAt(record, *newest)) return nullptr;
  return Infallible(catalog::AimAt, *newest, runtime().Random() | 1U, record.rounds());
}

bool Subscriber::IsTimeToChoose() {
  if (!waiter_.waiting() || !MayTakeReady()) return false;
  if (!choose_by_) {
    choose_by_ = Now() + kLinger;
    choose_timer_ = At(*choose_by_, [this] { Review(); });
  }
  const wire::Version* newest = newest_->version;
  const bool newer_is_coming =
      group().has_target() || (newest != nullptr && catalog::MayAimAt(group(), *newest));
  return !newer_is_coming || Now() >= *choose_by_;
}

void Subscriber::Apply(Change change) {
  if (!grouped()) return OnApplied(change(own_record_));
  changing_ = true;
  deps_.catalog.Send(
      &catalog::Catalog::Update, spec_.key, OfGroup(std::move(change), deps_.clock.NowMicros()),
      Now() + spec_.newest.timeout,
      Then<catalog::ModelRecord>(
          [this](const absl::StatusOr<catalog::ModelRecord>& r) { OnApplied(r.status()); }));
}

void Subscriber::OnApplied(const absl::Status& result) {
  const auto go_on = [this] {
    changing_ = false;
    Review();
  };
  if (result.ok()) return go_on();
  if (joined_.pending()) return joined_(result);
  const absl::Status failure = WithContext(result, "cannot follow " + spec_.Describe());
  failure_untold_ |= std::exchange(failure_, failure) != failure;
  change_timer_ = After(kFirstPause, go_on);
  Review();
}

// ---- Staging

void Subscriber::StageTarget() {
  const wire::Group::Round& target = group().target();
  VersionQuery query = QueryNewest();
  query.version = target.version_number();
  query.id = catalog::VersionId{target.version_id()};
  held_[target.id()].numbered = start_stage_(std::move(query));
  AwaitStage(target.id());
}

void Subscriber::AwaitStage(uint64_t round) {
  const NumberedStage& numbered = held_.at(round).numbered;
  auto on_news = [this, round, id = numbered.id](absl::StatusOr<v1::WaitStagedResponse> state) {
    const auto held = held_.find(round);
    if (held == held_.end() || held->second.numbered.id != id) return;
    if (!state.ok() || state->has_pending()) return AwaitStage(round);
    held->second.result = absl::Status(static_cast<absl::StatusCode>(state->failure().code()),
                                       state->failure().message());
    held->second.ended = Now();
    if (held->second.result->ok()) {
      failure_ = absl::OkStatus();
      failure_untold_ = false;
    } else {
      OnStageFailed(round, *held->second.result);
    }
    Review();
  };
  numbered.stage->Wait(kMaxTimeout, Then<v1::WaitStagedResponse>(std::move(on_news)));
}

// The client hears of each version's failure once. The stage is retried until there is a newer
// version.
void Subscriber::OnStageFailed(uint64_t round, const absl::Status& error) {
  const bool is_first = std::exchange(failed_round_, round) != round;
  const bool merely_late =
      absl::IsNotFound(error) &&
      catalog::FindVersion(model(), catalog::VersionId{group().last_target()}) == nullptr;
  const bool has_fallback = held_.at(round).numbered.stage->lost() &&
                            FindFallback(catalog::VersionId{group().last_target()}) != nullptr;
  if (!merely_late && !has_fallback) {
    failure_ = error;
    failure_untold_ |= is_first;
  }
  retry_pause_ = is_first ? kFirstPause : std::min(2 * retry_pause_, kLongestPause);
  retry_timer_ = After(retry_pause_, [this, round] {
    held_.erase(round);
    Review();
  });
}

// ---- Reporting

std::string Subscriber::ExplainWait() const {
  if (!failure_.ok()) return std::string(failure_.message());
  if (view_.members == nullptr) return "the catalog has not answered";
  if (!view_.catalog.ok() || !informed_) return catalog::ExplainDoubt(view_);
  if (const wire::Group::Member* gone = FindGone()) {
    return absl::StrCat("rank ", gone->rank(), ", on node ", Quote(gone->node().node()),
                        ", has died or is cut off; start it again");
  }
  if (const std::string ranks = catalog::ExplainGroupWait(group(), spec_.size); !ranks.empty()) {
    return absl::StrCat("waiting for ", ranks);
  }
  if (std::string warning = Warning(); !warning.empty()) return warning;
  return catalog::ExplainAbsence(model(), std::nullopt, spec_.newest.run);
}

v1::NextUpdateResponse Subscriber::TakeNews() {
  v1::NextUpdateResponse response;
  if (const Held* offer = Offer()) {
    response.set_stage(offer->numbered.id);
  } else if (!newest_.ok()) {  // A permanent error, so it is reported every time.
    SetFailure(WithContext(newest_.status(), "cannot follow " + spec_.Describe()),
               *response.mutable_failure());
  } else if (std::exchange(failure_untold_, false)) {
    SetFailure(failure_, *response.mutable_failure());
  } else {
    response.set_pending(Printable(ExplainWait()));
    response.set_warning(told_warning_ = Warning());
  }
  return response;
}

}  // namespace rdmad::pull
