#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/pull/views.h"
#include "client/pull/wants.h"
#include "client/pull/window.h"
#include "client/session/history.h"
#include "client/session/loan.h"

namespace rdmad::pull {

// The implementation of Staged.
class StagedPull {
 public:
  static absl::StatusOr<std::unique_ptr<StagedPull>> Begin(
      std::shared_ptr<session::Connection> connection, std::shared_ptr<session::ModelHistory> model,
      const v1::VersionQuery& query, std::shared_ptr<const Wants> wants,
      const PullOptions& options);

  static StagedPull& Of(Staged& staged) { return *staged.pull_; }

  // Takes over a stage that the daemon has begun.
  StagedPull(std::shared_ptr<session::Connection> connection,
             std::shared_ptr<session::ModelHistory> model, uint64_t stage,
             std::shared_ptr<const Wants> wants, const PullOptions& options);

  absl::StatusOr<bool> Poll(absl::Duration wait);
  absl::Status Wait();
  absl::StatusOr<PullReport> Report();
  absl::StatusOr<StagedTensors> List();

  // Map and Write begin an install. The reader does not count as serving the version until
  // MarkInstalled or ConfirmInstall, because the caller may have more work that can fail (CURRENT).
  absl::StatusOr<StagedTensors> Map();
  absl::StatusOr<PullReport> Write();
  absl::StatusOr<PullReport> Write(absl::Span<const Shard> into);
  absl::StatusOr<PullReport> Write(Destination& into);

  // The install counts once the last shard has been read.
  absl::StatusOr<std::unique_ptr<WindowReader>> Read(const WindowOptions& options);

  // Records that the install is complete. The daemon hears of it when the loan ends.
  void MarkInstalled();

  // Like MarkInstalled, but also tells the daemon now. If `is_ending`, the caller destroys this
  // object next, and unless views keep the loan alive its release reports the install instead.
  void ConfirmInstall(bool is_ending);

 private:
  const std::vector<tensors::LocalShard>& shards() const {
    return wants_->into->everything() ? listed_ : wants_->into->set().shards;
  }
  void WarnOnce(const std::string& warning);
  absl::Status Prepare(const v1::Staged& staged);
  absl::Status CheckSameEntries(const std::vector<tensors::LocalShard>& into) const;
  absl::Status ListEverything();
  void WriteReport(const v1::Staged& staged);
  absl::StatusOr<PullReport> Run(const tensors::Copies& copies,
                                 const std::vector<tensors::LocalShard>& into, absl::Time paused);

  const std::shared_ptr<session::Connection> connection_;
  const std::shared_ptr<session::ModelHistory> model_;
  const std::shared_ptr<const Wants> wants_;
  const ProgressCallback on_progress_;
  const absl::Time deadline_;
  absl::Time started_;
  absl::Time install_began_;
  std::shared_ptr<session::Loan> loan_;  // Null once the stage has failed.
  bool warned_ = false;
  bool has_asked_ = false;

  // Set if a GPU segment could not be mapped: the reason. Later polls ask for host memory only.
  std::string unshared_;

  std::optional<absl::Status> result_;

  std::shared_ptr<const v1::InstallPlan> plan_;
  StagedMemory memory_;

  // The version's tensors, if everything is wanted. They have no memory.
  std::vector<tensors::LocalShard> listed_;

  std::map<std::string, std::string> aliases_;
  Destination::LentInstall install_;  // It reads `memory_`. Null if everything is wanted.
  PullReport report_;
  uint64_t sequence_ = 0;
};

}  // namespace rdmad::pull
