#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/history.h"
#include "client/pending_commit.h"
#include "client/shard_set.h"

namespace rdmad::internal {

// A segment on loan for one rank's part. Unless it is sealed or withdrawn, destroying it aborts the
// version.
class OpenPart {
 public:
  // The aliases are those in `options`.
  static absl::StatusOr<std::unique_ptr<OpenPart>> Begin(std::shared_ptr<Connection> connection,
                                                         ModelHistory& model, const ShardSet& set,
                                                         const PushOptions& options);
  ~OpenPart();

  // Copies the next of the shards that Begin was given. Returns where each now lies.
  absl::StatusOr<std::vector<std::byte*>> Append(absl::Span<const LocalShard> shards,
                                                 const ProgressCallback& on_progress = nullptr);

  const Place& place() const { return segment_->place(); }

  absl::StatusOr<std::shared_ptr<PendingCommit>> Seal();
  absl::Status Withdraw();
  void GiveUp(absl::string_view reason);

 private:
  OpenPart(std::shared_ptr<Connection> connection, v1::BeginPushResponse loan, std::string model,
           absl::Duration timeout);
  absl::Status End(v1::EndPushRequest request);
  absl::Status Fuse(GpuStream stream, const std::vector<size_t>& shards,
                    const std::vector<CopyOp>& ops);

  const std::shared_ptr<Connection> connection_;
  const v1::BeginPushResponse loan_;
  const std::string model_;
  const absl::Duration timeout_;
  MappingRef segment_;
  uint64_t end_bytes_ = 0;
  size_t appended_ = 0;
  std::vector<std::optional<uint64_t>> checksums_;  // Of each shard, or empty if none are wanted.
  bool fp8_asked_ = false;
  bool fp8_made_ = false;
  bool ended_ = false;
};

// Fails the version for the other ranks, from one that has not begun its part.
void AbortVersion(std::shared_ptr<Connection> connection, ModelHistory& model, PushOptions options,
                  absl::string_view reason);

// Borrows a segment, copies the shards into it and seals it.
absl::StatusOr<std::shared_ptr<PendingCommit>> TakeSnapshot(
    const std::shared_ptr<Connection>& connection, ModelHistory& model, const ShardSet& set,
    const PushOptions& options);

}  // namespace rdmad::internal
