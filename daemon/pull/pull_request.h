#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/long_poll.h"
#include "daemon/base/session.h"
#include "daemon/metrics/stopwatch.h"
#include "daemon/parts/versions.h"
#include "daemon/pull/copy_cache.h"
#include "daemon/pull/delivery.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/replanning.h"

namespace rdmad::pull {

// One reader's request, also called a *stage*, from the search for its version until the reader
// releases the result. Once staged, the result is on loan: its segments stay until this object is
// destroyed, with no timeout (PINNED).
class PullRequest final : public Activity {
 public:
  struct Reader {
    SessionId session = {};
    std::string client;
    plan::LayoutRef wants;
    std::string gpu;  // The reader can map only this GPU's memory, and the host's.
    std::string group;
    int rank = 0;
    int size = 1;
  };

  // As the client timed it.
  struct Install {
    absl::Duration length;
    absl::Duration age;  // Since the install ended.
  };

  PullRequest(const Dependencies& deps, CopyCache& cache, Receiver& receiver, Reader reader,
              VersionQuery query);

  void Wait(absl::Duration wait, Reply<v1::WaitStagedResponse> reply);

  // For a reader that could not map its GPU's segments. Wait then gives only host memory.
  void MoveToHost();

  void OnInstalled(const Install& install) const;

  // Whether it failed because its version was lost with its holder.
  bool lost() const { return lost_; }

  // Lists the request as a transfer, from when its version is found until it fails or is released.
  void Report(metrics::StatusReport& report) const;

  const Reader& reader() const { return reader_; }
  const FoundVersion* staged() const { return result_ && try_.found ? &*try_.found : nullptr; }

 private:
  using Placements = std::map<uint64_t, parts::Placement>;

  // What is held while the pieces are laid out. A worker gets only the copies' tables.
  struct LayingOut {
    CopyCache::Turn turn;
    std::vector<VersionCopyRef> shared;
    VersionCopy::Spec rest;
  };

  // All that belongs to one try at one version.
  struct Try {
    std::unique_ptr<VersionSearch> search;
    std::optional<FoundVersion> found;
    std::unique_ptr<Replanning> replanning;
    plan::PlanRef plan;
    plan::DocumentRef install;
    parts::LeaseRef lease;
    Timer lease_review;
    LayingOut laying_out;
    std::vector<VersionCopyRef> copies;
    size_t found_copies = 0;                // The first this many `copies` already existed.
    const VersionCopy* own_copy = nullptr;  // The copy of the pieces that are in no GPU's share.
    uint64_t signature = 0;                 // Of the plan's pieces.
    std::shared_ptr<const std::vector<CopyLayout::Location>> locations;  // In `copies`.
    std::unique_ptr<Delivery> delivery;                                  // While one is under way.
    StagedSourcesRef sources;
    uint64_t total_bytes = 0;
    size_t unfinished = 0;
  };

  void Search();
  void MakePlan(const Placements& placements);
  void VetPlan(plan::PlanRef plan);
  std::vector<bool> FindLostRanks(const plan::Plan& plan) const;
  void UsePlan(plan::PlanRef plan);
  void LeaseLocalParts();
  void ReviewLeaseLater();
  bool LacksMemory() const;
  void LayOutPieces();
  void GatherPieces(CopyLayout layout);
  void OnCopyDone(size_t index, const absl::Status& result);
  void OnSourcesFailed(const absl::Status& error, bool is_own);
  bool HasDamagedCopy() const;
  bool OthersHaveCopies() const;
  void StartOver(const absl::Status& error, bool could_help, absl::Duration pause = {});
  void OnError(const absl::Status& error) override;
  void Restart(absl::Duration pause);
  void Fail(const absl::Status& error);
  void Deliver(const std::string& gpu);
  void OnDelivered(StagedSourcesRef sources);
  void Succeed();
  void NoteGpuReader();

  void Answer();
  v1::Progress MeasureProgress() const;
  std::string DescribeWait() const;
  v1::WaitStagedResponse DescribeState() const;
  void TellOfWarning();

  const Dependencies& deps_;
  CopyCache& cache_;
  Receiver& receiver_;
  const Reader reader_;
  VersionQuery query_;
  const absl::Time deadline_;
  metrics::Stopwatch stopwatch_;
  metrics::Sync sync_;                  // The version that was last found.
  std::optional<absl::Time> found_at_;  // Until it fails.
  Timer deadline_timer_;
  LongPoll<v1::WaitStagedResponse> waiter_;
  Try try_;
  int tries_ = 0;
  // The last version that was gone before it was fetched.
  std::optional<catalog::VersionId> missed_;
  bool lost_ = false;
  bool warning_untold_ = false;
  bool relays_failed_ = false;  // In the last try, relays did not supply the plan's pieces.
  std::optional<v1::WaitStagedResponse> result_;
};

}  // namespace rdmad::pull
