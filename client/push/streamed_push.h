#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/push/snapshot.h"
#include "client/session/client_state.h"

namespace rdmad::push {

// The implementation of PushStream.
//
// The daemon must know a segment's size to lend it, but a stream's size is known only at its end.
// So a stream is expected to repeat the layout of the model's last stream, and is written straight
// into a segment of that size. A model's first stream, or one that departs from that layout, is
// instead buffered in this process's memory until Finish. CutParts are always buffered.
class StreamedPush {
 public:
  static absl::StatusOr<std::unique_ptr<StreamedPush>> Begin(
      std::shared_ptr<session::ClientState> client, std::shared_ptr<session::Connection> connection,
      std::shared_ptr<session::ModelHistory> model, PushOptions options);
  ~StreamedPush() { GiveUp("its push was not finished"); }

  absl::Status Add(absl::Span<const Shard> shards);
  absl::StatusOr<bool> AddAsAlias(absl::Span<const Shard> shards, const std::string& target);
  absl::StatusOr<std::shared_ptr<session::PendingCommit>> Finish();
  void GiveUp(absl::string_view reason);

 private:
  using Buffer = std::unique_ptr<std::byte[]>;

  StreamedPush(std::shared_ptr<session::ClientState> client,
               std::shared_ptr<session::Connection> connection,
               std::shared_ptr<session::ModelHistory> model, PushOptions options);
  absl::Status CheckOpen() const;
  absl::Status Store(std::vector<tensors::LocalShard> shards);
  std::vector<size_t> ListStored(const std::string& name) const;
  absl::StatusOr<bool> RepeatsStored(absl::Span<const tensors::LocalShard> shards,
                                     absl::Span<const size_t> indexes) const;
  absl::StatusOr<std::vector<Buffer>> CopyAside(absl::Span<const tensors::LocalShard> shards) const;
  absl::Status MoveAside(absl::Span<tensors::LocalShard> shards);
  absl::Status LeaveSegment();

  const std::shared_ptr<session::ClientState> client_;
  const std::shared_ptr<session::Connection> connection_;
  const std::shared_ptr<session::ModelHistory> model_;
  PushOptions options_;
  std::shared_ptr<const session::StreamLayout> expected_;
  std::unique_ptr<OpenPart> part_;  // Set while the stream matches `expected_`.
  std::vector<Buffer> aside_;
  std::vector<tensors::LocalShard> stored_;  // These point into `part_` or `aside_`.
  CutParts cuts_;
  tensors::BytesByGpu given_bytes_;
  std::multimap<std::string, size_t> stored_by_name_;
  bool over_ = false;
};

}  // namespace rdmad::push
