#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/session/history.h"
#include "client/session/pending_commit.h"
#include "client/tensors/shard_set.h"
#include "common/mutex.h"
#include "rdmad/client.h"

namespace rdmad::session {

// Both functions validate the names. An empty `given_namespace` means RDMAD_NAMESPACE.
absl::StatusOr<v1::ModelName> NameNamespace(const std::string& given_namespace);
absl::StatusOr<v1::ModelName> NameModel(const std::string& given_namespace,
                                        const std::string& model);

// Returns `given`, or else RDMAD_RUN if that is set.
absl::StatusOr<std::optional<std::string>> ChooseRun(const std::optional<std::string>& given);

// The layout of a finished PushStream. The shards' `data` pointers are no longer valid.
struct StreamLayout {
  tensors::ShardSet set;
  std::map<std::string, std::string> aliases;
};

// What a Client keeps between calls: its connection, its history with each model, the pushes whose
// outcomes have not been reported to the caller, and the layout of each model's last PushStream.
class ClientState : public process::ProcessBound {
 public:
  ClientState(ConnectOptions options, std::shared_ptr<Connection> connection);

  const ConnectOptions& options() const { return options_; }

  // Returns the connection, and reconnects if it was lost. Waits for a restarting daemon for at
  // most min(`timeout`, kRestartPatience).
  absl::StatusOr<std::shared_ptr<Connection>> LiveConnection(absl::Duration timeout);

  // Returns this client's history with the model, or an error if the model's name is invalid.
  absl::StatusOr<std::shared_ptr<ModelHistory>> HistoryOf(const std::string& model);

  // Remembers a push that has just been sealed. Returns the oldest unreported failure of an earlier
  // push, and marks it reported. The failure is returned only after the new push is made, because
  // the other ranks may already know of it and expect this rank in the new version.
  absl::Status Track(std::shared_ptr<PendingCommit> commit);

  // Returns the layout of the model's last PushStream, or null if there was none.
  std::shared_ptr<const StreamLayout> LastStream(const std::string& model);
  void SetLastStream(const std::string& model, StreamLayout layout);

  absl::Status Close(absl::Duration timeout, bool failed);

 private:
  struct KeptHistory {
    std::shared_ptr<ModelHistory> history;
    uint64_t last_used = 0;
  };

  void Leave(Connection& connection, const std::map<std::string, KeptHistory>& histories,
             bool failed) const;

  const ConnectOptions options_;
  Mutex mutex_;
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);  // Null once closed.
  std::vector<std::shared_ptr<PendingCommit>> commits_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, KeptHistory> histories_ ABSL_GUARDED_BY(mutex_);
  uint64_t history_uses_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, std::shared_ptr<const StreamLayout>> streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::session
