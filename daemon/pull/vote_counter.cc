#include "daemon/pull/vote_counter.h"

#include <algorithm>

#include "daemon/catalog/group_record.h"
#include "daemon/catalog/keys.h"

namespace rdmad::pull {
namespace {

// Every node of the group hears each update of the late ranks. So a quick round makes no update,
// and a long round backs off between these bounds.
constexpr absl::Duration kFirstLatenessPause = absl::Milliseconds(100);
constexpr absl::Duration kLongestLatenessPause = absl::Seconds(1);

}  // namespace

VoteCounter::VoteCounter(const Dependencies& deps, uint64_t subscription,
                         std::function<const wire::Group&()> group, std::function<void()> on_due)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      group_(std::move(group)),
      on_due_(std::move(on_due)),
      tally_(subscription) {}

void VoteCounter::FollowOthers(const ModelKey& key) {
  votes_.emplace(mailbox(), deps_.catalog, catalog::VoteTopic(key), /*afresh=*/false,
                 [this](const catalog::TopicNews& news) {
                   tally_.Apply(news);
                   if (EndOfChoice() || EndOfStaging()) on_due_();
                 });
}

VoteCounter::Change VoteCounter::EndOfChoice() const {
  if (!tally_.AllHaveTakenChosen(group_())) return nullptr;
  return [round = group_().chosen().id()](wire::Group& group) { catalog::EndChoice(group, round); };
}

VoteCounter::Change VoteCounter::EndOfStaging() const {
  if (!tally_.AllHaveStagedTarget(group_())) return nullptr;
  return [round = group_().target().id()](wire::Group& group) { catalog::MarkReady(group, round); };
}

VoteCounter::Change VoteCounter::NoteOfLateRanks() {
  const wire::Group& now = group_();
  const std::pair rounds(now.target().id(), now.chosen().id());
  if (std::exchange(timed_rounds_, rounds) != rounds) {
    lateness_is_due_ = false;
    lateness_.Cancel();
    if (now.has_target() || now.has_chosen()) AwaitLateness(kFirstLatenessPause);
  }
  if (!std::exchange(lateness_is_due_, false)) return nullptr;
  wire::Group::Round target = tally_.DescribeTarget(now);
  wire::Group::Round chosen = tally_.DescribeChosen(now);
  if (target.late() == now.target().late() && chosen.late() == now.chosen().late()) return nullptr;
  return [target = std::move(target), chosen = std::move(chosen)](wire::Group& group) {
    catalog::NoteLate(group, target, chosen);
  };
}

void VoteCounter::AwaitLateness(absl::Duration pause) {
  lateness_ = After(pause, [this, pause] {
    lateness_is_due_ = true;
    AwaitLateness(std::min(2 * pause, kLongestLatenessPause));
    on_due_();
  });
}

}  // namespace rdmad::pull
