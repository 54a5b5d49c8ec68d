#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/connection.h"
#include "client/local_shards.h"

namespace rdmad::internal {

// What is behind a Staged.
class StagedPull {
 public:
  static absl::StatusOr<std::unique_ptr<StagedPull>> Begin(std::shared_ptr<Connection> connection,
                                                           const v1::VersionQuery& query,
                                                           std::vector<LocalShard> shards,
                                                           const PullOptions& options);
  ~StagedPull();

  absl::StatusOr<bool> Poll(absl::Duration wait);
  absl::Status Wait();
  absl::StatusOr<PullReport> Install();

 private:
  StagedPull(std::shared_ptr<Connection> connection, std::vector<LocalShard> shards,
             const PullOptions& options);
  absl::Status Prepare(const v1::Staged& staged);
  void Release();

  const std::shared_ptr<Connection> connection_;
  const std::vector<LocalShard> shards_;
  const ProgressCallback on_progress_;
  const absl::Time started_;
  const absl::Time deadline_;
  std::optional<uint64_t> stage_;  // While the daemon holds something for us.
  std::optional<absl::Status> result_;
  std::vector<MappingRef> mappings_;
  std::vector<CopyOp> copies_;
  PullReport report_;
};

}  // namespace rdmad::internal
