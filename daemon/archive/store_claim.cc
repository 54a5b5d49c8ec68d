#include "daemon/archive/store_claim.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "common/units.h"
#include "daemon/base/log.h"
#include "transports/finding.h"

namespace rdmad::archive {
namespace {

// Several renewals fit in kClaimValidity, so one slow renewal does not lose the claim.
constexpr absl::Duration kRenewalInterval = absl::Seconds(2);

// How long this daemon trusts its own claim without a renewal. It is well short of kClaimLifetime,
// after which others take the claim for dead.
constexpr absl::Duration kClaimValidity = absl::Seconds(10);

// A random pause of up to this breaks the tie between two clusters that ask at the same moment.
constexpr uint64_t kLongestAskPauseMillis = 500;

// A renewal must not queue behind writes to the store. Only one runs at a time, so a hung store
// ties up only one of these workers.
constexpr Work kClaimWork = Work::kBlocking;

absl::Status Unchecked() { return Unavailable("checking that no other cluster uses the store"); }

absl::Status ExplainWait(const Claimant& rival) {
  if (rival.catalog == 0) {
    return Unavailable(
        "node %s has claimed the store, and is cut off from its catalog; let it rejoin or stop it, "
        "or, if it is of another job, give each cluster its own --cluster",
        Quote(rival.process.node()));
  }
  return Unavailable(
      "waiting up to %s to see whether node %s, which is not in this cluster, still uses the store",
      FormatSeconds(kClaimLifetime), Quote(rival.process.node()));
}

}  // namespace

StoreClaim::StoreClaim(const Dependencies& deps, std::function<void()> on_change)
    : Activity(deps.archive.mailbox()),
      deps_(deps),
      on_change_(std::move(on_change)),
      why_not_(Unchecked()) {}

void StoreClaim::OnMembersChanged(const catalog::MembersRef& members) {
  const catalog::MembersRef before = std::exchange(members_, members);
  if (deps_.store.empty()) return;
  if (owner_ && members->Find(*owner_) != nullptr) owner_.reset();
  if (before->settled != members->settled) Step();
}

StoreClaim::State StoreClaim::state() const {
  return state_ == State::kOurs && Now() > valid_until_ ? State::kUnknown : state_;
}

Claimant StoreClaim::Self() const {
  return {deps_.self, members_->settled ? members_->catalog : 0};
}

void StoreClaim::Step() {
  if (stepping_) return;
  next_step_ = After(kRenewalInterval, [this] { Step(); });
  if (state() == State::kOurs && file_ != nullptr) return Renew();
  if (members_->settled && !owner_) Ask();
}

void StoreClaim::Renew() {
  stepping_ = true;
  Offload(
      kClaimWork, [file = file_, self = Self()] { return file->Hold(self); },
      Then<void>([this, began = Now()](const absl::Status& held) {
        if (held.ok() && Now() <= valid_until_) {
          valid_until_ = began + kClaimValidity;
          return Become(State::kOurs, Unchecked(), kRenewalInterval);
        }
        Become(State::kUnknown, Unchecked(), absl::ZeroDuration());
      }));
}

void StoreClaim::Ask() {
  stepping_ = true;
  const auto is_ours = [members = members_](const Claimant& other) {
    return other.catalog == members->catalog || members->Find(other.process) != nullptr;
  };
  auto claim = [lapsed = std::move(file_), folder = deps_.store, self = Self(), is_ours]() mutable {
    lapsed.reset();
    return Claim(folder, self, is_ours);
  };
  Offload(kClaimWork, std::move(claim),
          Then<ClaimResult>(std::bind_front(&StoreClaim::OnAsked, this, Now())));
}

void StoreClaim::OnAsked(absl::Time began, absl::StatusOr<ClaimResult> result) {
  const absl::Duration pause =
      absl::Milliseconds(1 + (runtime().Random() % kLongestAskPauseMillis));
  if (!result.ok()) {
    return Become(State::kUnknown,
                  WithContext(Finding::Of(result.status()).ToError(), "cannot claim the store"),
                  absl::IsNotFound(result.status()) ? pause : kRenewalInterval);
  }
  const auto earlier = std::exchange(rivals_touched_, {});
  if (result->rivals.empty()) {
    file_ = std::move(result->file);
    valid_until_ = began + kClaimValidity;
    return Become(State::kOurs, Unchecked(), kRenewalInterval);
  }
  for (const auto& [rival, holds, touched] : result->rivals) {
    // A rival that is cut off from its catalog may belong to this cluster after all.
    if (!holds || rival.catalog == 0 || members_->Find(rival.process) != nullptr) continue;
    rivals_touched_[rival.process.incarnation()] = touched;
    const auto last = earlier.find(rival.process.incarnation());
    if (last == earlier.end() || last->second == touched) continue;
    owner_ = rival.process;
    return Become(
        State::kTaken,
        Diagnose(Problem::kStoreTaken,
                 FailedPrecondition("'%s' is in use by node %s, which is not in this cluster",
                                    Printable(deps_.store), Quote(rival.process.node()))),
        kRenewalInterval);
  }
  Become(State::kUnknown, ExplainWait(result->rivals.front().claimant), pause);
}

void StoreClaim::Become(State state, absl::Status why_not, absl::Duration next_step) {
  if (std::exchange(state_, state) != state && state == State::kTaken) {
    LogError("%s", Finding::Of(why_not).ToString());
  }
  why_not_ = std::move(why_not);
  stepping_ = false;
  next_step_ = After(next_step, [this] { Step(); });
  on_change_();
}

}  // namespace rdmad::archive
