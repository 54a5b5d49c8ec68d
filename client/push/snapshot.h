#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/push/cut_parts.h"
#include "client/push/part_writer.h"
#include "client/session/history.h"
#include "client/session/pending_commit.h"
#include "client/tensors/shard_set.h"

namespace rdmad::push {

// The segments on loan for one rank's part. Unless it is sealed or withdrawn, destroying it aborts
// the version.
class OpenPart {
 public:
  // The aliases are those in `options`. With `can_arrange`, the shards must come through WriteAll.
  static absl::StatusOr<std::unique_ptr<OpenPart>> Begin(
      std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
      const tensors::ShardSet& set, const PushOptions& options, bool can_arrange = false);
  ~OpenPart();

  // Copies the next of the shards that Begin was given. Returns where each now lies.
  absl::StatusOr<std::vector<PartWriter::Location>> Append(
      absl::Span<const tensors::LocalShard> shards) {
    return writer_->Append(shards, nullptr);
  }

  // Copies all of them, as the daemon has asked.
  absl::Status WriteAll(absl::Span<const tensors::LocalShard> shards,
                        const ProgressCallback& on_progress);

  tensors::Place place() const { return writer_->place(); }

  // First writes `cuts`, which are those of all the shards, and so may wait for other ranks.
  absl::StatusOr<std::shared_ptr<session::PendingCommit>> Seal(const CutParts& cuts);
  absl::Status Withdraw();
  void GiveUp(absl::string_view reason);

 private:
  OpenPart(std::shared_ptr<session::Connection> connection, v1::BeginPushResponse loan,
           std::string model, absl::Duration timeout);
  absl::StatusOr<PartWriter::Target> Map(const tensors::ShardSet& set);
  absl::Status WriteCuts(const CutParts& cuts);
  absl::StatusOr<v1::EndPushResponse> End(v1::EndPushRequest request);

  const std::shared_ptr<session::Connection> connection_;
  v1::BeginPushResponse loan_;  // As it has turned out.
  const std::string model_;
  const absl::Duration timeout_;
  session::MappingRef on_gpu_;
  session::MappingRef on_host_;
  std::optional<PartWriter> writer_;
  bool fp8_asked_ = false;
  bool fp8_made_ = false;
  bool ended_ = false;
};

// Fails the version for the other ranks, from one that has not begun its part.
void AbortVersion(std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
                  PushOptions options, absl::string_view reason);

// Borrows a segment, copies the shards and their `cuts` into it, and seals it.
absl::StatusOr<std::shared_ptr<session::PendingCommit>> TakeSnapshot(
    const std::shared_ptr<session::Connection>& connection, session::ModelHistory& model,
    const tensors::ShardSet& set, const CutParts& cuts, const PushOptions& options);

}  // namespace rdmad::push
