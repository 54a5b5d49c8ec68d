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

// The segments on loan for one rank's part, from BeginPush to EndPush. Destroying the object aborts
// the version, unless the part was sealed or withdrawn.
class OpenPart {
 public:
  // Borrows segments for `set`, with the aliases in `options`. With `can_arrange`, the shards must
  // be written with WriteAll, not Append.
  static absl::StatusOr<std::unique_ptr<OpenPart>> Begin(
      std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
      const tensors::ShardSet& set, const PushOptions& options, bool can_arrange = false);
  ~OpenPart();

  // Copies the next few of the shards that Begin was given. Returns each shard's location.
  absl::StatusOr<std::vector<PartWriter::Location>> Append(
      absl::Span<const tensors::LocalShard> shards) {
    return writer_->Append(shards, nullptr);
  }

  // Copies all the shards, by the daemon's arrangement if it gave one.
  absl::Status WriteAll(absl::Span<const tensors::LocalShard> shards,
                        const ProgressCallback& on_progress);

  tensors::Place place() const { return writer_->place(); }

  // Writes `cuts`, the CutParts of all the shards, and seals the part. Writing `cuts` may wait for
  // other ranks.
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
  v1::BeginPushResponse loan_;  // The daemon's offer, corrected if less of the GPU was used.
  const std::string model_;
  const absl::Duration timeout_;
  session::MappingRef on_gpu_;
  session::MappingRef on_host_;
  std::optional<PartWriter> writer_;
  bool fp8_asked_ = false;
  bool fp8_made_ = false;
  bool ended_ = false;
};

// Aborts the version for the other ranks, from a rank that has not begun its part.
void AbortVersion(std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
                  PushOptions options, absl::string_view reason);

// Borrows a segment, copies the shards and their `cuts` into it, and seals it.
absl::StatusOr<std::shared_ptr<session::PendingCommit>> TakeSnapshot(
    const std::shared_ptr<session::Connection>& connection, session::ModelHistory& model,
    const tensors::ShardSet& set, const CutParts& cuts, const PushOptions& options);

}  // namespace rdmad::push
