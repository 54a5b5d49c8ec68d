#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/pending_commit.h"
#include "client/shard_set.h"
#include "rdmad/client.h"

namespace rdmad::internal {

// These check the names. With no namespace given, RDMAD_NAMESPACE applies.
absl::StatusOr<v1::ModelName> NameNamespace(const std::string& given_namespace);
absl::StatusOr<v1::ModelName> NameModel(const std::string& given_namespace,
                                        const std::string& model);

// What a PushStream held. The shards' memory is gone.
struct StreamLayout {
  ShardSet set;
  std::map<std::string, std::string> aliases;
};

// What a Client keeps between calls: its connection, the pushes whose outcome is untold, and the
// layouts of its streams.
class ClientState : public ProcessBound {
 public:
  ClientState(ConnectOptions options, std::shared_ptr<Connection> connection);

  const ConnectOptions& options() const { return options_; }

  // Waits a little, though not beyond `timeout`, for a daemon that is restarting.
  absl::StatusOr<std::shared_ptr<Connection>> LiveConnection(absl::Duration timeout);

  // The same, unless an earlier push has failed and nobody has been told.
  absl::StatusOr<std::shared_ptr<Connection>> ConnectionForPush(absl::Duration timeout);

  void Track(std::shared_ptr<PendingCommit> commit);

  // Null if there was none.
  std::shared_ptr<const StreamLayout> LastStream(const std::string& model);
  void SetLastStream(const std::string& model, StreamLayout layout);

  absl::Status Close(absl::Duration timeout);

 private:
  // Returns the oldest failure that nobody has been told of, once.
  absl::Status CollectFailure();

  const ConnectOptions options_;
  std::mutex mutex_;
  std::shared_ptr<Connection> connection_;  // Null once closed.
  std::vector<std::shared_ptr<PendingCommit>> commits_;
  std::map<std::string, std::shared_ptr<const StreamLayout>> streams_;
};

}  // namespace rdmad::internal
