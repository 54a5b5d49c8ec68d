#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/long_poll.h"
#include "daemon/monitor/stopwatch.h"
#include "daemon/relay/replanning.h"
#include "daemon/session.h"
#include "daemon/store/versions.h"
#include "daemon/transfer/staging_cache.h"

namespace rdmad {

// One reader's request, from the search for its version until it releases the result. Once staged
// it is a loan: it pins its segments until it is destroyed, and no timer ends that (PINNED).
class Stage final : public Activity {
 public:
  struct Reader {
    SessionId session = {};
    std::string client;
    LayoutRef wants;
    std::string gpu;  // It maps only this one's memory, and the host's.
    std::string group;
    int rank = 0;
    int size = 1;
  };

  // As the client timed it.
  struct Install {
    absl::Duration length;
    absl::Duration age;  // Since its end.
  };

  Stage(const NodeContext& context, StagingCache& cache, Receiver& receiver, Reader reader,
        VersionQuery query);

  void Wait(absl::Duration wait, Reply<v1::WaitStagedResponse> reply);
  void OnInstalled(const Install& install) const;

  // Whether it failed because its version went with its holder.
  bool lost() const { return lost_; }

  // It is a transfer from when its version is found until it fails or is released.
  void Report(StatusReport& report) const;

  const Reader& reader() const { return reader_; }
  const FoundVersion* staged() const { return result_ && try_.found ? &*try_.found : nullptr; }

 private:
  // Where one of the plan's pieces is, or will be.
  struct Location {
    const Staging* staging = nullptr;
    const StagedPiece* piece = nullptr;
  };

  // All that belongs to one try at one version.
  struct Try {
    std::unique_ptr<VersionSearch> search;
    std::optional<FoundVersion> found;
    std::unique_ptr<Replanning> replanning;
    PlanRef plan;
    DocumentRef install;
    LeaseRef lease;
    std::vector<StagingRef> stagings;
    const Staging* own_staging = nullptr;
    std::vector<Location> locations;
    size_t unfinished = 0;
  };

  void Search();
  void MakePlan(const std::map<uint64_t, std::string>& gpus_by_part);
  void VetPlan(PlanRef plan);
  std::vector<bool> FindLostRanks(const Plan& plan) const;
  void UsePlan(PlanRef plan);
  void LeaseLocalParts();
  void GatherPieces();
  void OnStagingDone(const Staging& staging, const absl::Status& result);
  bool OthersHaveCopies() const;
  void StartOver(const absl::Status& error, bool could_help, absl::Duration pause = {});
  void OnError(const absl::Status& error) override;
  void Restart(absl::Duration pause);
  void Fail(const absl::Status& error);
  void Succeed();

  v1::Progress MeasureProgress() const;
  std::string DescribeWait() const;
  v1::WaitStagedResponse DescribeState() const;
  void TellOfWarning();

  const NodeContext& context_;
  StagingCache& cache_;
  Receiver& receiver_;
  const Reader reader_;
  VersionQuery query_;
  const absl::Time deadline_;
  Stopwatch stopwatch_;
  Sync sync_;                           // The version that was last found.
  std::optional<absl::Time> found_at_;  // Until it fails.
  Timer deadline_timer_;
  LongPoll<v1::WaitStagedResponse> waiter_;
  Try try_;
  int tries_ = 0;
  bool lost_ = false;
  bool warning_untold_ = false;
  bool relays_failed_ = false;  // To give the plan's own pieces, in the last try.
  std::optional<v1::WaitStagedResponse> result_;
};

}  // namespace rdmad
