#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "daemon/catalog/group_record.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/pull_request.h"
#include "daemon/pull/vote_counter.h"

namespace rdmad::pull {

// A validated v1::SubscribeRequest.
struct SubscriptionSpec {
  ModelKey key;  // With no group, the subscriber is on its own.
  int rank = 0;
  int size = 1;
  std::string gpu;
  VersionQuery newest;  // Its timeout bounds each try at staging a version.

  std::string Describe() const;  // "model 'policy' in group 'replica-3'"
};

// One rank's subscription to a model. It stages its group's target versions, and offers the client
// the versions that the group chooses (see catalog/group_record.h). A subscriber with no group acts
// as a group of one, whose record stays in this object.
//
// It holds at most three stages (BOUNDED), and drops each when the record stops naming it.
class Subscriber final : public Activity {
 public:
  struct NumberedStage {
    uint64_t id = 0;
    std::unique_ptr<PullRequest> stage;
  };
  using StartStage = std::function<NumberedStage(VersionQuery)>;

  // `live` lists this node's subscriptions, and must outlive them. If `joined` gets an error, the
  // subscriber is unusable. If the catalog is slow, `joined` gets OK, and Next reports any later
  // error.
  Subscriber(const Dependencies& deps, std::set<uint64_t>& live, SubscriptionSpec spec,
             StartStage start_stage, Reply<void> joined);
  ~Subscriber() override;

  // Why it waits for the next run, if it does.
  std::string Warning() const;

  void Next(absl::Duration wait, Reply<v1::NextUpdateResponse> reply);

  // Hands over the stage on offer. Returns null if `stage` is not its ID.
  std::unique_ptr<PullRequest> Claim(uint64_t stage);

  // Lists the stages that are arriving, or have just arrived. Older stages are left out, since the
  // client may never claim them.
  void Report(metrics::StatusReport& report) const;

 private:
  using Change = std::function<absl::Status(wire::Group&)>;

  struct Held {
    NumberedStage numbered;
    std::optional<absl::Status> result;
    absl::Time ended = absl::InfiniteFuture();
  };

  bool grouped() const { return !spec_.key.group.empty(); }
  const wire::Group& group() const { return grouped() ? view_.record->group() : own_record_; }
  const wire::Model& model() const { return view_.model(); }
  VersionQuery QueryNewest() const;
  const wire::Version* FindFallback(catalog::VersionId lost) const;
  bool MayTakeReady() const;
  const Held* FindHeld(const wire::Group::Round& round) const;
  const Held* Offer() const;
  bool IsGone(const wire::Group::Member& member) const;
  const wire::Group::Member* FindGone() const;
  bool IsMember() const { return catalog::IsMember(group(), spec_.rank, id_); }

  void Watch();
  void OnView(absl::StatusOr<catalog::ModelView> view);
  void Review();
  void Vote();
  void StageTarget();
  void AwaitStage(uint64_t round);
  void OnStageFailed(uint64_t round, const absl::Status& error);
  bool IsTimeToChoose();
  Change JoinChange() const;
  Change NeededChange();
  Change NeededStep();
  void Apply(Change change);
  void OnApplied(const absl::Status& result);

  std::string ExplainWait() const;
  v1::NextUpdateResponse TakeNews();

  const Dependencies& deps_;
  std::set<uint64_t>& live_;
  const SubscriptionSpec spec_;
  const StartStage start_stage_;
  const uint64_t id_;
  Reply<void> joined_;
  LongPoll<v1::NextUpdateResponse> waiter_;

  catalog::ModelView view_;  // It has no members until the catalog first answers.
  bool informed_ = false;  // Some view has been confirmed, so the first version will not be stale.
  absl::StatusOr<VersionChoice> newest_ = VersionChoice();  // As of the last Review.
  std::string told_warning_;
  wire::Group own_record_;
  bool changing_ = false;
  std::map<uint64_t, Held> held_;       // By round.
  wire::Vote vote_;                     // The last vote cast.
  std::optional<VoteCounter> counter_;  // Only rank 0 has one.

  absl::Status failure_;  // The latest failure. Cleared when a stage succeeds.
  bool failure_untold_ = false;
  uint64_t failed_round_ = 0;
  absl::Duration retry_pause_;
  std::optional<absl::Time> choose_by_;
  Timer join_timer_, watch_timer_, change_timer_, retry_timer_, choose_timer_;
};

}  // namespace rdmad::pull
