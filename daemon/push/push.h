#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/long_poll.h"
#include "daemon/base/session.h"
#include "daemon/catalog/view.h"
#include "daemon/memory/memory.h"
#include "daemon/metrics/status_report.h"
#include "daemon/metrics/stopwatch.h"
#include "daemon/parts/demand.h"
#include "daemon/plan/part_layout.h"
#include "daemon/push/dependencies.h"
#include "daemon/push/maxima_exchange.h"
#include "daemon/push/sealed_parts.h"
#include "daemon/push/succession.h"
#include "transports/segment.h"

namespace rdmad::push {

// A validated v1::BeginPushRequest.
struct PushSpec {
  SessionId session = {};
  ModelKey model;
  Claim claim;
  bool mortal = false;  // Its client has promised to call Leave, so a disconnection is a death.
  plan::ContentId layout;
  plan::ContentId metadata;
  int keep = 0;
  bool can_arrange = false;
  absl::Duration timeout;
  std::string gpu;
};

// One rank's push, from its request for a segment until both the catalog and the client know the
// outcome. Only the catalog decides the outcome: a push that wants to abort asks the catalog, and
// may lose to a commit.
class Push final : public Activity {
 public:
  // Gives the push its attempt in a life, or refuses the push. If the model's last attempt failed,
  // the last argument lists the attempts for which some rank has sealed.
  using Admit = std::function<absl::StatusOr<wire::Attempt>(const PushSpec&, const wire::Life&,
                                                            const catalog::ModelView&,
                                                            const std::vector<wire::Attempt>&)>;

  struct Replies {
    Reply<v1::BeginPushResponse> begun;
    Reply<void> decided;   // When the client can be told the outcome.
    Reply<void> finished;  // When the Push may be destroyed.
  };

  // `parts` belongs to the model, and `demands` to the node. Both must outlive the push.
  Push(const Dependencies& deps, uint64_t id, PushSpec spec, std::string client, SealedParts& parts,
       parts::Demands& demands, Admit admit, Replies replies);

  const PushSpec& spec() const { return spec_; }
  const std::optional<wire::Attempt>& attempt() const { return attempt_; }
  bool undecided() const { return attempt_.has_value() && !outcome_.has_value(); }
  bool preparing() const { return state_ == State::kPreparing; }

  // From the client.
  absl::Status ShareMaxima(const v1::CutBoxes& batch);
  void WaitMaxima(uint32_t batch, absl::Duration wait, Reply<v1::WaitMaximaResponse> reply);
  absl::Status End(const v1::EndPushRequest& request);
  void Wait(absl::Duration wait, Reply<v1::WaitCommitResponse> reply);
  void OnClientGone();
  void WithdrawIfAbandoned();

  // From the catalog.
  void OnModelChanged(const catalog::ModelView& view);
  void OnMembersChanged(const catalog::MembersRef& members);
  void Review();  // Call when the sealed parts have changed.
  void Announce();

  void Report(metrics::StatusReport& report) const;

 private:
  enum class State : uint8_t {
    kPreparing,  // The client waits for a segment.
    kWriting,    // The client has the segment on loan, until it ends the push, whatever is decided.
    kSealed,     // The snapshot is a part, and the version may commit.
    kOver,       // This rank has nothing more to give.
  };

  void OnError(const absl::Status& error) override;
  void Arrange();
  void ShareArrangement(plan::ArrangementRef arrangement);
  void FindMetadata();
  void AwaitStore();
  void ReadCatalog();
  void OnView(catalog::ModelView view);
  void SeekLife(catalog::ModelView view);
  void AwaitChange(absl::Time until, absl::Status otherwise);
  absl::Status TakeAttempt(Ruling ruling);
  void Allocate();
  void OnAllocated(memory::Lent lent);
  void OnSegmentReady();
  void AwaitEnrolment(std::function<void()> then);
  void Enrol(Reply<void> reply);
  void BeginLife(uint64_t ruled_revision);
  void Lend();
  absl::Status CheckMayExchange() const;
  void Seal(const v1::EndPushRequest& request);
  void Withdraw();

  void StartCommit();
  void RequestAbort(const absl::Status& cause);
  void Decide(absl::Status outcome);
  void SetOutcome(const absl::Status& outcome);
  void Persist(const wire::Version& version);
  void OnPersisted(const absl::Status& result);
  void Unannounce();
  void FinishIfOver();

  void Lap(metrics::Phase phase);
  std::string Subject() const;
  std::string SubjectForLog() const;
  void LogNewLife(const wire::Model& before) const;
  void LogOutcome() const;
  std::string ExplainWait() const;
  v1::WaitCommitResponse DescribeOutcome() const;

  const Dependencies& deps_;
  const uint64_t id_;
  const PushSpec spec_;
  const Claim& claim_ = spec_.claim;
  const std::string client_;
  SealedParts& parts_;
  const Admit admit_;
  const absl::Time started_;
  metrics::Stopwatch stopwatch_;
  Reply<v1::BeginPushResponse> begun_;
  Reply<void> decided_;
  Reply<void> finished_;
  LongPoll<v1::WaitCommitResponse> waiter_;

  State state_ = State::kPreparing;
  plan::PartIndexRef index_;
  std::shared_ptr<parts::Demand> demand_;
  plan::ArrangementRef arrangement_;        // Null if the shards are to be written whole.
  plan::DocumentRef arrangement_document_;  // Held so that the client can download it.
  std::optional<Timer> arrangement_patience_;
  plan::DocumentRef metadata_;
  memory::Extents extents_;  // Empty unless this push has memory on loan.
  std::optional<Finding> host_staging_;
  catalog::ModelView view_;
  // The failure that `sealed_attempts_` was listed after.
  std::optional<wire::Attempt> known_failure_;
  std::vector<wire::Attempt> sealed_attempts_;
  Ruling ruling_;
  uint64_t ruled_serial_ = 0;  // Of the view that `ruling_` was made on.
  std::optional<absl::Time> deferred_until_;
  std::optional<wire::Attempt> attempt_;
  std::unique_ptr<MaximaExchange> exchange_;  // Set from the first maxima until the outcome.
  wire::SealedPart sealed_;
  std::shared_ptr<const SealedRanks> ranks_;  // Set from the seal until the outcome.
  std::shared_ptr<const void> following_;     // Keeps news of the other ranks coming.
  Timer follow_timer_;
  std::optional<wire::Process> first_node_;  // Rank 0's node, as of the seal.
  bool announced_ = false;
  bool committing_ = false;

  bool aborting_ = false;
  std::optional<absl::Status> outcome_;
  bool persisting_ = false;  // Committed, but the client is not told until the version is durable.
  absl::Status persisted_;
  bool client_knows_ = false;  // Or the client no longer cares.
  absl::Time deadline_;
  Timer deadline_timer_;
  Timer retry_timer_;
};

}  // namespace rdmad::push
