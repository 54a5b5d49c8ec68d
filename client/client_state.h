#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/pending_commit.h"
#include "rdmad/client.h"

namespace rdmad::internal {

// These check the names. With no namespace given, RDMAD_NAMESPACE applies.
absl::StatusOr<v1::ModelName> NameNamespace(const std::string& given_namespace);
absl::StatusOr<v1::ModelName> NameModel(const std::string& given_namespace,
                                        const std::string& model);

// What a Client keeps between calls: its connection, and the pushes whose outcome is untold.
class ClientState {
 public:
  ClientState(ConnectOptions options, std::shared_ptr<Connection> connection);

  const ConnectOptions& options() const { return options_; }

  // Waits a little, though not beyond `timeout`, for a daemon that is restarting.
  absl::StatusOr<std::shared_ptr<Connection>> LiveConnection(absl::Duration timeout);

  void Track(std::shared_ptr<PendingCommit> commit);

  // Returns the oldest failure that nobody has been told of, once.
  absl::Status CollectFailure();

  absl::Status Close(absl::Duration timeout);

 private:
  const ConnectOptions options_;
  std::mutex mutex_;
  std::shared_ptr<Connection> connection_;  // Null once closed.
  std::vector<std::shared_ptr<PendingCommit>> commits_;
};

}  // namespace rdmad::internal
