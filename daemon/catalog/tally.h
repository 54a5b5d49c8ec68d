#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "daemon/catalog/follower.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {

// A group's votes, as its rank 0 counts them. Each vote costs the same in a group of any size.
class Tally {
 public:
  // `own` is rank 0's subscription, whose vote never passes through the catalog.
  explicit Tally(uint64_t own) : own_(own) {}

  void SetOwn(const wire::Vote& vote);

  // Takes news of the group's topic of votes.
  void Apply(const TopicNews& news);

  // Each returns false if the group has no such round.
  bool AllHaveStagedTarget(const wire::Group& group) const;
  bool AllHaveTakenChosen(const wire::Group& group) const;

  // The group's target or chosen round, with the ranks that are late now.
  wire::Group::Round DescribeTarget(const wire::Group& group) const;
  wire::Group::Round DescribeChosen(const wire::Group& group) const;

 private:
  // One field of the votes.
  class Count {
   public:
    void Set(uint64_t subscription, uint64_t round);  // Zero for none.
    bool IsUnanimous(const wire::Group& group, uint64_t round) const;
    wire::Group::Round WithLate(const wire::Group& group, wire::Group::Round round) const;
    uint64_t RoundOf(uint64_t subscription) const;

   private:
    std::map<uint64_t, uint64_t> rounds_;  // By subscription.
    std::map<uint64_t, int> votes_;        // By round.
  };

  void Set(uint64_t subscription, const wire::Vote& vote);

  const uint64_t own_;
  wire::Vote own_vote_;
  Count staged_;
  Count taken_;
};

}  // namespace rdmad::catalog
