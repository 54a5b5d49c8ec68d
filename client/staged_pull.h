#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/history.h"
#include "client/loan.h"
#include "client/views.h"
#include "client/wants.h"

namespace rdmad::internal {

// What is behind a Staged.
class StagedPull {
 public:
  static absl::StatusOr<std::unique_ptr<StagedPull>> Begin(std::shared_ptr<Connection> connection,
                                                           std::shared_ptr<ModelHistory> model,
                                                           const v1::VersionQuery& query,
                                                           std::shared_ptr<const Wants> wants,
                                                           const PullOptions& options);

  // Takes over a stage that the daemon has begun.
  StagedPull(std::shared_ptr<Connection> connection, std::shared_ptr<ModelHistory> model,
             uint64_t stage, std::shared_ptr<const Wants> wants, const PullOptions& options);

  absl::StatusOr<bool> Poll(absl::Duration wait);
  absl::Status Wait();
  absl::StatusOr<PullReport> Report();
  absl::StatusOr<StagedTensors> List();
  absl::StatusOr<StagedTensors> Map();
  absl::StatusOr<PullReport> Install();
  absl::StatusOr<PullReport> Install(absl::Span<const Shard> into);

  // Passes an install's result on. Unless this is about to end, the daemon must be told.
  absl::StatusOr<PullReport> Tell(absl::StatusOr<PullReport> installed);

 private:
  const std::vector<LocalShard>& shards() const {
    return wants_->everything ? listed_ : wants_->into->shards;
  }
  void WarnOnce(const std::string& warning);
  void MarkInstalled(absl::Time began);
  absl::Status Prepare(const v1::Staged& staged);
  absl::Status ListEverything();
  void WriteReport(const v1::Staged& staged);
  absl::StatusOr<PullReport> Run(const Copies& copies, const std::vector<LocalShard>& into,
                                 absl::Time paused);

  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<ModelHistory> model_;
  const std::shared_ptr<const Wants> wants_;
  const ProgressCallback on_progress_;
  const absl::Time deadline_;
  absl::Time started_;
  std::shared_ptr<Loan> loan_;  // While the daemon holds something for us.
  bool warned_ = false;
  std::optional<absl::Status> result_;

  std::shared_ptr<const v1::InstallPlan> plan_;
  StagedMemory memory_;
  std::vector<LocalShard> listed_;  // If everything is wanted. These have no memory.
  std::map<std::string, std::string> aliases_;
  Copies copies_;
  PullReport report_;
  uint64_t sequence_ = 0;
};

}  // namespace rdmad::internal
