#include "daemon/catalog/tally.h"

#include <algorithm>
#include <climits>

#include "absl/strings/numbers.h"

namespace rdmad::catalog {

void Tally::SetOwn(const wire::Vote& vote) {
  own_vote_ = vote;
  Set(own_, vote);
}

void Tally::Apply(const TopicNews& news) {
  if (news.whole) {
    staged_ = taken_ = {};
    Set(own_, own_vote_);
  }
  for (const auto& [name, value] : news.values) {
    uint64_t subscription = 0;
    wire::Vote vote;
    if (value && !vote.ParseFromString(*value)) vote.Clear();
    if (absl::SimpleAtoi(name, &subscription)) Set(subscription, vote);
  }
}

bool Tally::AllHaveStagedTarget(const wire::Group& group) const {
  return staged_.IsUnanimous(group, group.target().id());
}

bool Tally::AllHaveTakenChosen(const wire::Group& group) const {
  return taken_.IsUnanimous(group, group.chosen().id());
}

wire::Group::Round Tally::DescribeTarget(const wire::Group& group) const {
  return staged_.WithLate(group, group.target());
}

wire::Group::Round Tally::DescribeChosen(const wire::Group& group) const {
  return taken_.WithLate(group, group.chosen());
}

void Tally::Set(uint64_t subscription, const wire::Vote& vote) {
  staged_.Set(subscription, vote.staged());
  taken_.Set(subscription, vote.taken());
}

void Tally::Count::Set(uint64_t subscription, uint64_t round) {
  if (const auto before = rounds_.extract(subscription); before && --votes_[before.mapped()] == 0) {
    votes_.erase(before.mapped());
  }
  if (round == 0) return;
  rounds_[subscription] = round;
  ++votes_[round];
}

// The count alone is not enough, since it may include subscriptions that are no longer members.
bool Tally::Count::IsUnanimous(const wire::Group& group, uint64_t round) const {
  const auto votes = votes_.find(round);
  return votes != votes_.end() && votes->second >= group.members_size() &&
         std::ranges::all_of(group.members(), [&](const wire::Group::Member& member) {
           return RoundOf(member.subscription()) == round;
         });
}

wire::Group::Round Tally::Count::WithLate(const wire::Group& group,
                                          wire::Group::Round round) const {
  std::string& late = *round.mutable_late();
  late.clear();
  for (const wire::Group::Member& member : group.members()) {
    if (round.id() == 0 || RoundOf(member.subscription()) == round.id()) continue;
    const auto rank = static_cast<size_t>(member.rank());
    late.resize(std::max(late.size(), (rank / CHAR_BIT) + 1));
    char& bits = late[rank / CHAR_BIT];
    bits = static_cast<char>(static_cast<unsigned char>(bits) | (1U << (rank % CHAR_BIT)));
  }
  return round;
}

uint64_t Tally::Count::RoundOf(uint64_t subscription) const {
  const auto found = rounds_.find(subscription);
  return found == rounds_.end() ? 0 : found->second;
}

}  // namespace rdmad::catalog
