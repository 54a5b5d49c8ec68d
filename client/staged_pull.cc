#include "client/staged_pull.h"

#include <utility>

#include "client/install.h"
#include "common/clock.h"

namespace rdmad::internal {
namespace {

constexpr absl::Duration kProgressInterval = absl::Milliseconds(100);

// Asking this often is how a client notices that its daemon has hung.
constexpr absl::Duration kLongestPoll = absl::Seconds(1);

}  // namespace

StagedPull::StagedPull(std::shared_ptr<Connection> connection, std::vector<LocalShard> shards,
                       const PullOptions& options)
    : connection_(std::move(connection)),
      shards_(std::move(shards)),
      on_progress_(options.on_progress),
      started_(MonotonicNow()),
      deadline_(started_ + options.timeout) {}

StagedPull::~StagedPull() { Release(); }

absl::StatusOr<std::unique_ptr<StagedPull>> StagedPull::Begin(
    std::shared_ptr<Connection> connection, const v1::VersionQuery& query,
    std::vector<LocalShard> shards, const PullOptions& options) {
  std::unique_ptr<StagedPull> pull(
      new StagedPull(std::move(connection), std::move(shards), options));
  Connection& daemon = *pull->connection_;
  RDMAD_ASSIGN_OR_RETURN(const std::string layout, SerialiseLayout(pull->shards_, {}));
  v1::StageRequest request;
  request.set_session(daemon.session());
  *request.mutable_query() = query;
  RDMAD_ASSIGN_OR_RETURN(const v1::StageResponse response,
                         WithDocuments([&](bool again) -> absl::StatusOr<v1::StageResponse> {
                           RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(),
                                                  daemon.Upload(layout, again));
                           return daemon.Call<v1::StageResponse>(request, options.timeout);
                         }));
  pull->stage_ = response.stage();
  return pull;
}

absl::StatusOr<bool> StagedPull::Poll(absl::Duration wait) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  if (!result_) {
    v1::WaitStagedRequest request;
    request.set_session(connection_->session());
    request.set_stage(stage_.value_or(0));
    request.set_wait_seconds(absl::ToDoubleSeconds(wait));
    const auto response = connection_->Call<v1::WaitStagedResponse>(request, wait);
    // A call also times out when it is this process that was stopped for a while.
    if (absl::IsDeadlineExceeded(response.status()) && MonotonicNow() < deadline_) return false;
    if (response.ok() && response->has_pending()) {
      if (on_progress_)
        on_progress_(response->pending().done_bytes(), response->pending().total_bytes());
      return false;
    }
    if (!response.ok()) {
      result_ = response.status();
    } else {
      result_ =
          response->has_staged() ? Prepare(response->staged()) : ToStatus(response->failure());
      if (!result_->ok()) Release();
    }
  }
  RDMAD_RETURN_IF_ERROR(*result_);
  return true;
}

absl::Status StagedPull::Wait() {
  while (true) {
    RDMAD_ASSIGN_OR_RETURN(const bool ready, Poll(on_progress_ ? kProgressInterval : kLongestPoll));
    if (ready) return absl::OkStatus();
  }
}

absl::StatusOr<PullReport> StagedPull::Install() {
  RDMAD_RETURN_IF_ERROR(Wait());
  const absl::Time paused = MonotonicNow();
  RunCopies(copies_, connection_->copy_threads());
  const absl::Time now = MonotonicNow();
  report_.install_seconds = absl::ToDoubleSeconds(now - paused);
  report_.seconds = absl::ToDoubleSeconds(now - started_);
  return report_;
}

absl::Status StagedPull::Prepare(const v1::Staged& staged) {
  RDMAD_ASSIGN_OR_RETURN(const auto plan, connection_->GetPlan(staged.plan()));
  std::vector<std::span<std::byte>> sources;
  for (const v1::Staged::Source& source : staged.sources()) {
    RDMAD_ASSIGN_OR_RETURN(MappingRef mapping,
                           connection_->mapper().Map(source.segment(), Access::kReadOnly));
    if (source.offset() > mapping->size_bytes())
      return Internal("a source lies outside its segment");
    sources.push_back(std::span(mapping->data(), mapping->size_bytes()).subspan(source.offset()));
    if (mappings_.empty() || mappings_.back() != mapping) mappings_.push_back(std::move(mapping));
  }
  RDMAD_ASSIGN_OR_RETURN(copies_, PrepareInstall(*plan, sources, shards_));

  report_.version = staged.version();
  report_.run = staged.run();
  report_.transfer_seconds = staged.transfer_seconds();
  for (const auto& [transport, bytes] : staged.bytes_by_transport()) {
    report_.bytes_by_transport[transport] = bytes;
    report_.bytes += bytes;
  }
  for (const v1::Route& route : staged.routes()) {
    report_.routes.push_back({route.node(), route.transport(), route.reason()});
  }
  if (on_progress_) on_progress_(report_.bytes, report_.bytes);
  return absl::OkStatus();
}

void StagedPull::Release() {
  if (stage_) connection_->Release(*std::exchange(stage_, std::nullopt));
}

}  // namespace rdmad::internal
