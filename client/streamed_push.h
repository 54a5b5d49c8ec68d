#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/client_state.h"
#include "client/snapshot.h"

namespace rdmad::internal {

// What is behind a PushStream.
//
// A segment's size must be known before it is lent, and a stream's is not. So a stream is expected
// to repeat the model's last one, and goes straight into a segment for that. If there was none, or
// from where it differs, it waits in this process's memory until Finish.
class StreamedPush {
 public:
  static absl::StatusOr<std::unique_ptr<StreamedPush>> Begin(std::shared_ptr<ClientState> client,
                                                             std::shared_ptr<Connection> connection,
                                                             std::shared_ptr<ModelHistory> model,
                                                             PushOptions options);
  ~StreamedPush() { GiveUp("its push was not finished"); }

  absl::Status Add(absl::Span<const Shard> shards);
  absl::StatusOr<bool> AddAsAlias(absl::Span<const Shard> shards, const std::string& target);
  absl::StatusOr<std::shared_ptr<PendingCommit>> Finish();
  void GiveUp(absl::string_view reason);

 private:
  using Buffer = std::unique_ptr<std::byte[]>;

  StreamedPush(std::shared_ptr<ClientState> client, std::shared_ptr<Connection> connection,
               std::shared_ptr<ModelHistory> model, PushOptions options);
  absl::Status CheckOpen() const;
  absl::Status Store(std::vector<LocalShard> shards);
  std::vector<LocalShard> ListStored(const std::string& name) const;
  absl::StatusOr<std::vector<Buffer>> CopyAside(absl::Span<const LocalShard> shards) const;
  absl::Status MoveAside(absl::Span<LocalShard> shards);
  absl::Status LeaveSegment();

  const std::shared_ptr<ClientState> client_;
  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<ModelHistory> model_;
  PushOptions options_;
  std::shared_ptr<const StreamLayout> expected_;
  std::unique_ptr<OpenPart> part_;  // For as long as the stream is as expected.
  std::vector<Buffer> aside_;
  std::vector<LocalShard> stored_;  // These point into the part or the buffers.
  BytesByGpu given_bytes_;
  std::multimap<std::string, size_t> stored_by_name_;
  bool over_ = false;
};

}  // namespace rdmad::internal
