#include "client/pull/staged_pull.h"

#include <algorithm>
#include <set>
#include <utility>

#include "client/process/interruption.h"
#include "client/pull/install.h"
#include "client/session/contents.h"
#include "common/clock.h"

namespace rdmad::pull {
namespace {

// How often a wait reports progress, if the caller asked for it: enough for a smooth progress bar.
constexpr absl::Duration kProgressInterval = absl::Milliseconds(100);

Shard Publish(const tensors::LocalShard& shard, void* data) {
  const auto list = [](const Dims& dims) { return std::vector<int64_t>(dims.begin(), dims.end()); };
  return {shard.name,
          shard.dtype,
          data,
          list(shard.box.extent),
          list(shard.global_shape),
          list(shard.box.offset)};
}

bool SameMemory(const tensors::LocalShard& a, const tensors::LocalShard& b) {
  return a.data == b.data && a.strides == b.strides && a.place == b.place;
}

}  // namespace

StagedPull::StagedPull(std::shared_ptr<session::Connection> connection,
                       std::shared_ptr<session::ModelHistory> model, uint64_t stage,
                       std::shared_ptr<const Wants> wants, const PullOptions& options)
    : connection_(std::move(connection)),
      model_(std::move(model)),
      wants_(std::move(wants)),
      on_progress_(options.on_progress),
      deadline_(MonotonicNow() + options.timeout),
      started_(MonotonicNow()),
      loan_(std::make_shared<session::Loan>(connection_, stage)) {}

absl::StatusOr<std::unique_ptr<StagedPull>> StagedPull::Begin(
    std::shared_ptr<session::Connection> connection, std::shared_ptr<session::ModelHistory> model,
    const v1::VersionQuery& query, std::shared_ptr<const Wants> wants, const PullOptions& options) {
  const absl::Time started = MonotonicNow();
  v1::StageRequest request;
  *request.mutable_query() = query;
  RDMAD_ASSIGN_OR_RETURN(const auto response,
                         wants->Ask<v1::StageResponse>(*connection, request, options.timeout));
  auto pull = std::make_unique<StagedPull>(std::move(connection), std::move(model),
                                           response.stage(), std::move(wants), options);
  pull->started_ = started;
  pull->WarnOnce(response.warning());
  return pull;
}

void StagedPull::WarnOnce(const std::string& warning) {
  if (!warning.empty() && !std::exchange(warned_, true)) process::Warn(warning);
}

absl::StatusOr<bool> StagedPull::Poll(absl::Duration wait) {
  RDMAD_RETURN_IF_ERROR(connection_->CheckNotForked());
  if (!result_) {
    v1::WaitStagedRequest request;
    request.set_session(connection_->session());
    request.set_stage(loan_->id());
    request.set_wait_seconds(absl::ToDoubleSeconds(wait));
    request.set_on_host(!unshared_.empty());
    // Report the GPU's state once, for a subscription's next stage, which the daemon starts itself.
    if (!std::exchange(has_asked_, true)) wants_->into->set().home.TellOfGpu(request);
    const auto response = connection_->CallInterruptibly<v1::WaitStagedResponse>(request, wait);
    if (absl::IsCancelled(response.status())) return response.status();  // The stage goes on.
    // A call also times out if this process was stopped for a while, so poll again.
    if (absl::IsDeadlineExceeded(response.status()) && MonotonicNow() < deadline_) return false;
    if (response.ok() && response->has_pending()) {
      WarnOnce(response->warning());
      RDMAD_RETURN_IF_ERROR(process::CheckNotInterrupted());
      if (on_progress_)
        on_progress_(response->pending().done_bytes(), response->pending().total_bytes());
      return false;
    }
    if (!response.ok()) {
      result_ = response.status();
    } else {
      result_ = response->has_staged() ? Prepare(response->staged())
                                       : session::ToStatus(response->failure());
      if (absl::IsUnimplemented(*result_) && response->has_staged() && unshared_.empty()) {
        unshared_ = session::ExplainUnshared(*std::exchange(result_, std::nullopt));
        return false;
      }
      if (!result_->ok()) loan_.reset();
    }
  }
  RDMAD_RETURN_IF_ERROR(*result_);
  return true;
}

absl::Status StagedPull::Wait() {
  while (true) {
    RDMAD_ASSIGN_OR_RETURN(const bool ready,
                           Poll(on_progress_ ? kProgressInterval : session::kLongestPoll));
    if (ready) return absl::OkStatus();
  }
}

absl::StatusOr<PullReport> StagedPull::Report() {
  RDMAD_RETURN_IF_ERROR(Wait());
  return report_;
}

absl::StatusOr<StagedTensors> StagedPull::List() {
  RDMAD_RETURN_IF_ERROR(Wait());
  StagedTensors tensors = {.aliases = aliases_};
  const std::vector<bool> missing = FindMissing(*plan_);
  for (size_t i = 0; i < shards().size(); ++i) {
    if (!missing[i]) tensors.shards.push_back(Publish(shards()[i], nullptr));
  }
  return tensors;
}

absl::StatusOr<StagedTensors> StagedPull::Map() {
  if (wants_->into->set().home.gpu != nullptr) {
    return FailedPrecondition(
        "this was staged for a GPU, and views are of host memory; install it, read it through a "
        "window, or stage with no destination");
  }
  RDMAD_RETURN_IF_ERROR(Wait());
  RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<const Views> views,
                         Views::Make(loan_, *plan_, memory_, shards()));
  install_began_ = MonotonicNow();
  StagedTensors tensors = {.aliases = aliases_, .owner = views};
  const std::vector<bool> missing = FindMissing(*plan_);
  for (size_t i = 0; i < shards().size(); ++i) {
    if (!missing[i]) tensors.shards.push_back(Publish(shards()[i], views->data(i)));
  }
  return tensors;
}

absl::StatusOr<PullReport> StagedPull::Write() {
  if (wants_->into->everything() || !wants_->into->set().has_memory) {
    return FailedPrecondition("this was staged with no destination; give one to install into");
  }
  RDMAD_RETURN_IF_ERROR(Wait());
  return Run(install_->copies(), shards(), MonotonicNow());
}

absl::StatusOr<PullReport> StagedPull::Write(absl::Span<const Shard> into) {
  RDMAD_RETURN_IF_ERROR(Wait());
  const absl::Time paused = MonotonicNow();
  RDMAD_ASSIGN_OR_RETURN(const std::vector<tensors::LocalShard> checked,
                         tensors::CheckShards(into));
  RDMAD_RETURN_IF_ERROR(tensors::CheckDestinations(checked));
  RDMAD_RETURN_IF_ERROR(CheckSameEntries(checked));
  if (!wants_->into->everything() && wants_->into->set().has_memory &&
      std::ranges::equal(checked, shards(), SameMemory))
    return Run(install_->copies(), checked, paused);
  RDMAD_ASSIGN_OR_RETURN(const auto copies, PrepareInstall(*plan_, memory_.sources, checked));
  return Run(copies, checked, paused);
}

absl::StatusOr<PullReport> StagedPull::Write(Destination& into) {
  if (&into == wants_->into.get()) return Write();
  RDMAD_RETURN_IF_ERROR(Wait());
  const absl::Time paused = MonotonicNow();
  const tensors::ShardSet& set = into.set();
  if (!set.has_memory) return InvalidArgument("wants have no memory to install into; give shards");
  RDMAD_RETURN_IF_ERROR(tensors::CheckDestinations(set.shards));
  // Equal layouts have the same entries, and are far quicker to compare.
  if (wants_->into->everything() || set.layout != wants_->into->set().layout)
    RDMAD_RETURN_IF_ERROR(CheckSameEntries(set.shards));
  RDMAD_ASSIGN_OR_RETURN(const auto install, into.LendInstall(plan_, memory_.sources));
  return Run(install->copies(), set.shards, paused);
}

absl::Status StagedPull::CheckSameEntries(const std::vector<tensors::LocalShard>& into) const {
  const auto [given, staged] =
      std::ranges::mismatch(into, shards(), &tensors::LocalShard::SameEntryAs);
  if (given == into.end() && staged == shards().end()) return absl::OkStatus();
  return (given != into.end() ? *given : *staged)
      .Blame(InvalidArgument("the destination differs here from what was staged; keep its names, "
                             "dtypes and boxes, or stage again"));
}

absl::StatusOr<PullReport> StagedPull::Run(const tensors::Copies& copies,
                                           const std::vector<tensors::LocalShard>& into,
                                           absl::Time paused) {
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(into));
  if (const absl::Status ran = copies.Run(connection_->copy_threads()); !ran.ok()) {
    return DataLoss(
        "the GPU failed during the install, and its tensors may be partly written; restart this "
        "process (%s)",
        ran.message());
  }
  install_began_ = paused;
  const absl::Time now = MonotonicNow();
  report_.install_seconds = absl::ToDoubleSeconds(now - paused);
  report_.seconds = absl::ToDoubleSeconds(now - started_);
  return report_;
}

absl::StatusOr<std::unique_ptr<WindowReader>> StagedPull::Read(const WindowOptions& options) {
  const tensors::ShardSet& set = wants_->into->set();
  if (set.has_memory || set.home.gpu == nullptr) {
    return FailedPrecondition("a window is for wants that were staged for a GPU; stage those");
  }
  RDMAD_RETURN_IF_ERROR(Wait());
  WindowReader::Spec spec = {loan_, memory_, set.home.gpu, options.size_bytes};
  const std::vector<bool> missing = FindMissing(*plan_);
  for (size_t i = 0; i < set.shards.size(); ++i) {
    if (!missing[i]) spec.shards.push_back(Publish(set.shards[i], set.shards[i].data));
  }
  spec.on_all_read = [loan = loan_, model = model_, run = report_.run, version = report_.version,
                      sequence = sequence_, began = MonotonicNow()] {
    loan->MarkInstalled(began);
    model->OnInstalled(run, version, sequence);
    loan->TellOfInstall();
  };
  return WindowReader::Open(std::move(spec), install_->copies());
}

void StagedPull::MarkInstalled() {
  loan_->MarkInstalled(install_began_);
  model_->OnInstalled(report_.run, report_.version, sequence_);
}

void StagedPull::ConfirmInstall(bool is_ending) {
  MarkInstalled();
  if (!is_ending || loan_.use_count() > 1) loan_->TellOfInstall();
}

absl::Status StagedPull::Prepare(const v1::Staged& staged) {
  model_->OnStaged(staged);
  sequence_ = staged.sequence();
  RDMAD_ASSIGN_OR_RETURN(const session::Connection::Plan plan, connection_->GetPlan(staged.plan()));
  plan_ = plan.install;
  report_.unread = plan.unread;
  const auto map = [this](uint64_t segment) {
    return connection_->mapper().Map(segment, Access::kReadOnly, wants_->into->set().home.gpu);
  };
  RDMAD_ASSIGN_OR_RETURN(memory_, StagedMemory::Map(staged, map));
  if (wants_->into->everything()) {
    RDMAD_RETURN_IF_ERROR(ListEverything());
  } else {
    RDMAD_ASSIGN_OR_RETURN(install_, wants_->into->LendInstall(plan_, memory_.sources));
  }
  WriteReport(staged);
  if (on_progress_) on_progress_(report_.bytes, report_.bytes);
  return absl::OkStatus();
}

absl::Status StagedPull::ListEverything() {
  RDMAD_ASSIGN_OR_RETURN(VersionContents contents, session::ReadContents(plan_->contents()));
  for (VersionContents::Tensor& tensor : contents.tensors) {
    listed_.push_back({.name = std::move(tensor.name),
                       .dtype = tensor.dtype,
                       .global_shape = ToDims(tensor.shape),
                       .box = Box::Whole(tensor.shape)});
  }
  aliases_ = std::move(contents.aliases);
  if (std::cmp_equal(plan_->tensors_size(), listed_.size())) return absl::OkStatus();
  return Internal("the daemon's install plan does not fit its own list of tensors");
}

void StagedPull::WriteReport(const v1::Staged& staged) {
  report_.version = staged.version();
  report_.run = staged.run();
  report_.host_staging = staged.host_staging();
  report_.host_staging_is_planned = staged.host_staging_is_planned();
  for (const std::string& fault :
       {wants_->into->set().home.host_staging, memory_.host_staging, unshared_}) {
    if (fault.empty()) continue;
    report_.host_staging = fault;
    report_.host_staging_is_planned = false;
  }
  report_.gpu_bytes = install_ == nullptr ? 0 : install_->gpu_bytes();
  report_.seconds = absl::ToDoubleSeconds(MonotonicNow() - started_);
  report_.passed_over.assign(staged.passed_over().begin(), staged.passed_over().end());
  report_.wire_bytes = staged.wire_bytes();
  report_.transfer_seconds = staged.transfer_seconds();
  for (const auto& [transport, bytes] : staged.bytes_by_transport()) {
    report_.bytes_by_transport[transport] = bytes;
    report_.bytes += bytes;
  }
  for (const v1::Route& route : staged.routes()) {
    report_.routes.push_back(
        {route.node(), route.transport(), route.reason(), route.fallback_cause()});
  }
  const std::vector<bool> missing = FindMissing(*plan_);
  std::set<std::string> named;
  for (size_t i = 0; i < missing.size(); ++i) {
    if (missing[i] && named.insert(shards()[i].name).second)
      report_.missing.push_back(shards()[i].name);
  }
}

}  // namespace rdmad::pull
