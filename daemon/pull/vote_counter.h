#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "daemon/catalog/follower.h"
#include "daemon/catalog/tally.h"
#include "daemon/pull/dependencies.h"

namespace rdmad::pull {

// Rank 0's duty to its group: it counts the ranks' votes, and says which changes of the record they
// call for.
class VoteCounter final : private Activity {
 public:
  using Change = std::function<void(wire::Group&)>;

  // `group` returns the current record. `on_due` is called when a change may have become due even
  // though the record has not changed.
  VoteCounter(const Dependencies& deps, uint64_t subscription,
              std::function<const wire::Group&()> group, std::function<void()> on_due);

  // Not needed if there are no other ranks.
  void FollowOthers(const ModelKey& key);

  void SetOwn(const wire::Vote& vote) { tally_.SetOwn(vote); }

  // Each returns null if there is nothing to do.
  Change EndOfChoice() const;
  Change EndOfStaging() const;
  Change NoteOfLateRanks();

 private:
  void AwaitLateness(absl::Duration pause);

  const Dependencies& deps_;
  const std::function<const wire::Group&()> group_;
  const std::function<void()> on_due_;
  catalog::Tally tally_;
  std::optional<catalog::Follower> votes_;

  std::pair<uint64_t, uint64_t> timed_rounds_;  // The target's round and the chosen round.
  bool lateness_is_due_ = false;
  Timer lateness_;
};

}  // namespace rdmad::pull
