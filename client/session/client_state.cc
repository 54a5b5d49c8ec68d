#include "client/session/client_state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/process/interruption.h"
#include "client/session/keepers.h"
#include "common/clock.h"
#include "common/environment.h"
#include "common/names.h"

namespace rdmad::session {
namespace {

// Long enough for a supervisor to restart the daemon, and short enough to report a dead one soon.
constexpr absl::Duration kRestartPatience = absl::Seconds(10);
// Limits on the per-model caches, because a job may use any number of model names (BOUNDED).
constexpr size_t kStreamsRemembered = 16;
constexpr size_t kHistoriesRemembered = 4096;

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

absl::StatusOr<std::optional<std::string>> ChooseRun(const std::optional<std::string>& given) {
  std::string run = given.value_or(GetVariable("RDMAD_RUN"));
  if (!given && run.empty()) return std::nullopt;
  RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("run label", run));
  return run;
}

ClientState::ClientState(ConnectOptions options, std::shared_ptr<Connection> connection)
    : options_(std::move(options)), connection_(std::move(connection)) {}

absl::StatusOr<std::shared_ptr<Connection>> ClientState::LiveConnection(absl::Duration timeout) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  const absl::Time give_up = MonotonicNow() + std::min(timeout, kRestartPatience);
  while (true) {
    MutexLock lock(mutex_);
    if (connection_ == nullptr) return FailedPrecondition("this client is closed; connect again");
    if (!connection_->lost()) return connection_;
    absl::StatusOr<std::shared_ptr<Connection>> fresh = Connection::Open(options_.socket);
    if (fresh.ok()) return connection_ = *std::move(fresh);
    lock.Unlock();
    if (MonotonicNow() >= give_up || absl::IsResourceExhausted(fresh.status())) return fresh;
    absl::SleepFor(process::kInterruptionInterval);
    RDMAD_RETURN_IF_ERROR(process::CheckNotInterrupted());
  }
}

absl::StatusOr<std::shared_ptr<ModelHistory>> ClientState::HistoryOf(const std::string& model) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  RDMAD_ASSIGN_OR_RETURN(v1::ModelName name, NameModel(options_.name_space, model));
  // The key includes the namespace, because RDMAD_NAMESPACE may change between calls.
  const std::string key = absl::StrCat(name.name_space(), "/", model);
  const MutexLock lock(mutex_);
  if (histories_.size() >= kHistoriesRemembered && !histories_.contains(key)) {
    histories_.erase(std::ranges::min_element(
        histories_, {}, [](const auto& entry) { return entry.second.last_used; }));
  }
  KeptHistory& kept = histories_[key];
  kept.last_used = ++history_uses_;
  if (kept.history == nullptr) {
    kept.history = std::make_shared<ModelHistory>(ProcessHistory::OfThisProcess(), std::move(name));
  }
  return kept.history;
}

std::shared_ptr<const StreamLayout> ClientState::LastStream(const std::string& model) {
  const MutexLock lock(mutex_);
  const auto found = streams_.find(model);
  return found == streams_.end() ? nullptr : found->second;
}

void ClientState::SetLastStream(const std::string& model, StreamLayout layout) {
  const MutexLock lock(mutex_);
  if (streams_.size() >= kStreamsRemembered && !streams_.contains(model)) streams_.clear();
  streams_[model] = std::make_shared<StreamLayout>(std::move(layout));
}

absl::Status ClientState::Track(std::shared_ptr<PendingCommit> commit) {
  const MutexLock lock(mutex_);
  absl::Status failure;
  for (auto earlier = commits_.begin(); earlier != commits_.end() && failure.ok();) {
    // Skip another rank's push of the same version: it shares the new push's outcome.
    const std::optional<absl::Status> untold =
        (*earlier)->IsOfSameVersion(*commit) ? std::nullopt : (*earlier)->Collect(*commit);
    earlier = untold ? commits_.erase(earlier) : earlier + 1;
    failure = untold.value_or(absl::OkStatus());
  }
  const uint64_t version = commits_.emplace_back(std::move(commit))->version();
  if (failure.ok()) return failure;
  return WithContext(failure,
                     absl::StrCat("version ", version, " is pushed, but an earlier push failed"));
}

absl::Status ClientState::Close(absl::Duration timeout, bool failed) {
  if (!CheckNotForked().ok()) return absl::OkStatus();  // The parent's pushes are not ours.
  const absl::Time deadline = MonotonicNow() + timeout;
  MutexLock lock(mutex_);
  const std::shared_ptr<Connection> connection = std::move(connection_);
  const std::vector<std::shared_ptr<PendingCommit>> commits = std::exchange(commits_, {});
  const std::map<std::string, KeptHistory> histories = std::exchange(histories_, {});
  lock.Unlock();

  absl::Status first_failure;
  for (const std::shared_ptr<PendingCommit>& commit : commits) {
    if (commit->told()) continue;
    const absl::Status outcome = commit->Wait(deadline - MonotonicNow());
    commit->Abandon(WithAdvice(outcome, "The client was closed, which aborts it"));
    first_failure.Update(commit->Wait(absl::ZeroDuration()));
  }
  if (connection != nullptr && !histories.empty()) Leave(*connection, histories, failed);
  return first_failure;
}

void ClientState::Leave(Connection& connection, const std::map<std::string, KeptHistory>& histories,
                        bool failed) const {
  v1::LeaveRequest request;
  request.set_session(connection.session());
  request.set_failed(failed);
  for (const auto& [model, kept] : histories) {
    if (const std::optional<uint64_t> life = kept.history->OnClosed())
      request.add_kept_lives(*life);
  }
  if (!failed && !request.kept_lives().empty()) {
    request.set_keeper(KeeperAt(options_.socket).value_or(0));
  }
  connection.Call<v1::LeaveResponse>(request).IgnoreError();
}

}  // namespace rdmad::session
