#include "client/client_state.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "client/interruption.h"
#include "common/clock.h"
#include "common/environment.h"
#include "common/names.h"

namespace rdmad::internal {
namespace {

constexpr absl::Duration kRestartPatience = absl::Seconds(10);
constexpr size_t kStreamsRemembered = 16;

}  // namespace

absl::StatusOr<v1::ModelName> NameNamespace(const std::string& given_namespace) {
  v1::ModelName name;
  name.set_name_space(given_namespace.empty() ? GetVariable("RDMAD_NAMESPACE") : given_namespace);
  if (!name.name_space().empty()) RDMAD_RETURN_IF_ERROR(CheckName("namespace", name.name_space()));
  return name;
}

absl::StatusOr<v1::ModelName> NameModel(const std::string& given_namespace,
                                        const std::string& model) {
  RDMAD_RETURN_IF_ERROR(CheckCompoundName("model name", model));
  RDMAD_ASSIGN_OR_RETURN(v1::ModelName name, NameNamespace(given_namespace));
  name.set_model(model);
  return name;
}

ClientState::ClientState(ConnectOptions options, std::shared_ptr<Connection> connection)
    : options_(std::move(options)), connection_(std::move(connection)) {}

absl::StatusOr<std::shared_ptr<Connection>> ClientState::LiveConnection(absl::Duration timeout) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  const absl::Time give_up = MonotonicNow() + std::min(timeout, kRestartPatience);
  while (true) {
    std::unique_lock lock(mutex_);
    if (connection_ == nullptr) return FailedPrecondition("this client is closed; connect again");
    if (!connection_->lost()) return connection_;
    absl::StatusOr<std::shared_ptr<Connection>> fresh = Connection::Open(options_.socket);
    if (fresh.ok()) return connection_ = *std::move(fresh);
    lock.unlock();
    if (MonotonicNow() >= give_up) return fresh;
    absl::SleepFor(kInterruptionInterval);
    RDMAD_RETURN_IF_ERROR(CheckNotInterrupted());
  }
}

absl::StatusOr<std::shared_ptr<Connection>> ClientState::ConnectionForPush(absl::Duration timeout) {
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, LiveConnection(timeout));
  RDMAD_RETURN_IF_ERROR(
      WithContext(CollectFailure(), "an earlier push failed, so this one was not made"));
  return connection;
}

std::shared_ptr<const StreamLayout> ClientState::LastStream(const std::string& model) {
  const std::scoped_lock lock(mutex_);
  const auto found = streams_.find(model);
  return found == streams_.end() ? nullptr : found->second;
}

void ClientState::SetLastStream(const std::string& model, StreamLayout layout) {
  const std::scoped_lock lock(mutex_);
  if (streams_.size() >= kStreamsRemembered && !streams_.contains(model)) streams_.clear();
  streams_[model] = std::make_shared<StreamLayout>(std::move(layout));
}

void ClientState::Track(std::shared_ptr<PendingCommit> commit) {
  const std::scoped_lock lock(mutex_);
  commits_.push_back(std::move(commit));
}

absl::Status ClientState::CollectFailure() {
  const std::scoped_lock lock(mutex_);
  for (auto commit = commits_.begin(); commit != commits_.end();) {
    const std::optional<absl::Status> untold = (*commit)->Collect();
    commit = untold ? commits_.erase(commit) : commit + 1;
    if (untold && !untold->ok()) return *untold;
  }
  return absl::OkStatus();
}

absl::Status ClientState::Close(absl::Duration timeout) {
  if (!CheckNotForked().ok()) return absl::OkStatus();  // The parent's pushes are not ours.
  const absl::Time deadline = MonotonicNow() + timeout;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Connection> connection = std::move(connection_);
  const std::vector<std::shared_ptr<PendingCommit>> commits = std::exchange(commits_, {});
  lock.unlock();

  absl::Status first_failure;
  for (const std::shared_ptr<PendingCommit>& commit : commits) {
    if (commit->told()) continue;
    const absl::Status outcome = commit->Wait(deadline - MonotonicNow());
    commit->Abandon(WithAdvice(outcome, "The client was closed, which aborts it"));
    first_failure.Update(commit->Wait(absl::ZeroDuration()));
  }
  return first_failure;
}

}  // namespace rdmad::internal
