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

// These check the names. With no namespace given, RDMAD_NAMESPACE applies.
absl::StatusOr<v1::ModelName> NameNamespace(const std::string& given_namespace);
absl::StatusOr<v1::ModelName> NameModel(const std::string& given_namespace,
                                        const std::string& model);

// `given`, or else RDMAD_RUN if that is set.
absl::StatusOr<std::optional<std::string>> ChooseRun(const std::optional<std::string>& given);

// What a PushStream held. The shards' memory is gone.
struct StreamLayout {
  tensors::ShardSet set;
  std::map<std::string, std::string> aliases;
};

// What a Client keeps between calls: its connection, its history with each model, the pushes whose
// outcome is untold, and the layouts of its streams.
class ClientState : public process::ProcessBound {
 public:
  ClientState(ConnectOptions options, std::shared_ptr<Connection> connection);

  const ConnectOptions& options() const { return options_; }

  // Waits a little, though not beyond `timeout`, for a daemon that is restarting.
  absl::StatusOr<std::shared_ptr<Connection>> LiveConnection(absl::Duration timeout);

  // Checks the name.
  absl::StatusOr<std::shared_ptr<ModelHistory>> HistoryOf(const std::string& model);

  // Returns the oldest failure of an earlier push that nobody has been told of, once. That is told
  // only after this push has been made: the other ranks may know already, and be counting on it.
  absl::Status Track(std::shared_ptr<PendingCommit> commit);

  // Null if there was none.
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
