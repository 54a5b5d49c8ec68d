#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/session/history.h"
#include "client/session/pending_commit.h"
#include "client/tensors/shard_set.h"

namespace rdmad::push {

// A segment on loan for one rank's part. Unless it is sealed or withdrawn, destroying it aborts the
// version.
class OpenPart {
 public:
  // The aliases are those in `options`.
  static absl::StatusOr<std::unique_ptr<OpenPart>> Begin(
      std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
      const tensors::ShardSet& set, const PushOptions& options);
  ~OpenPart();

  // Copies the next of the shards that Begin was given. Returns where each now lies.
  absl::StatusOr<std::vector<std::byte*>> Append(absl::Span<const tensors::LocalShard> shards,
                                                 const ProgressCallback& on_progress = nullptr);

  const tensors::Place& place() const { return segment_->place(); }

  absl::StatusOr<std::shared_ptr<session::PendingCommit>> Seal();
  absl::Status Withdraw();
  void GiveUp(absl::string_view reason);

 private:
  OpenPart(std::shared_ptr<session::Connection> connection, v1::BeginPushResponse loan,
           std::string model, absl::Duration timeout);
  absl::StatusOr<v1::EndPushResponse> End(v1::EndPushRequest request);
  absl::Status Fuse(GpuStream stream, const std::vector<size_t>& shards,
                    const std::vector<CopyOp>& ops);

  const std::shared_ptr<session::Connection> connection_;
  const v1::BeginPushResponse loan_;
  const std::string model_;
  const absl::Duration timeout_;
  session::MappingRef segment_;
  uint64_t end_bytes_ = 0;
  size_t appended_ = 0;
  std::vector<std::optional<uint64_t>> checksums_;  // Of each shard, or empty if none are wanted.
  bool fp8_asked_ = false;
  bool fp8_made_ = false;
  bool ended_ = false;
};

// Fails the version for the other ranks, from one that has not begun its part.
void AbortVersion(std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
                  PushOptions options, absl::string_view reason);

// Borrows a segment, copies the shards into it and seals it.
absl::StatusOr<std::shared_ptr<session::PendingCommit>> TakeSnapshot(
    const std::shared_ptr<session::Connection>& connection, session::ModelHistory& model,
    const tensors::ShardSet& set, const PushOptions& options);

}  // namespace rdmad::push
