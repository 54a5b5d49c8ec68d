#include "tests/sim/sim_client.h"

#include <fcntl.h>

#include <cstring>
#include <vector>

#include "client/pull/staged_memory.h"
#include "client/push/part_writer.h"
#include "client/session/connection.h"
#include "common/check.h"
#include "daemon/memory/memory.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

// Longer than any timeout that a test gives, so that only a catalog outage outlasts it.
constexpr double kPatienceSeconds = 600;

}  // namespace

v1::ModelName NameOf(const ModelKey& model) {
  v1::ModelName name;
  name.set_name_space(model.name_space);
  name.set_model(model.model);
  return name;
}

SimClient::SimClient(SimCluster& cluster, const std::string& node, const ModelKey& model)
    : cluster_(cluster), node_(&cluster.node(node)), name_(NameOf(model)) {
  Connect();
}

SimClient::SimClient(SimCluster& cluster, const std::string& node, SimProcess& process)
    : cluster_(cluster),
      node_(&cluster.node(node)),
      name_(NameOf({"", kSimModel})),
      process_(&process),
      history_(std::in_place, process.history, name_) {
  Connect();
}

void SimClient::Connect() {
  session_ = SessionId{cluster_.runtime.Random()};
  OpenSession(*node_, {session_, "a simulated client", process_ == nullptr ? 0 : process_->uid});
}

bool SimClient::Reconnect() {
  const std::string& name = node_->config.name;
  if (!cluster_.IsRunning(name)) return false;
  if (node_ != &cluster_.node(name)) {
    node_ = &cluster_.node(name);
    Connect();
  }
  return true;
}

void SimClient::UseGpu(int ordinal) {
  const std::shared_ptr<GpuDriver> driver = NewSimDriver(cluster_.gpus.at(node_->config.name));
  gpu_ = Gpu::Open(*driver, driver->gpus().at(ordinal)).value();
}

void SimClient::Leave() { Call<v1::LeaveResponse>(v1::LeaveRequest()).IgnoreError(); }

void SimClient::StartOver() {
  CloseSession(*node_, session_);
  history_.emplace(process_->history, name_);
  Connect();
}

absl::StatusOr<uint64_t> SimClient::BeginPush(const RankWeights& weights,
                                              const PushOptions& options) {
  v1::BeginPushRequest request;
  *request.mutable_name() = name_;
  request.set_run(options.run);
  if (options.version) request.set_version(*options.version);
  request.set_rank(options.rank);
  request.set_world_size(options.world_size);
  request.set_keep(options.keep);
  request.set_force(options.force);
  request.set_can_arrange(arranges);
  NameGpu(request);
  if (history_) {
    *request.mutable_trainer() = history_->AsTrainer();
    request.mutable_trainer()->set_job(process_->job);
    request.mutable_trainer()->set_publisher(options.publication);
  }
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(), UploadLayout(weights));
  RDMAD_ASSIGN_OR_RETURN(const auto loan, Call<v1::BeginPushResponse>(request));
  if (history_) history_->OnPushBegun(loan, options.publication);
  pushed_segment_ = loan.segment();
  push::PartWriter::Target target = {loan.size_bytes(), loan.gpu_bytes()};
  std::vector<session::MappingRef> mappings;
  for (const auto& [id, location] : {std::pair(loan.segment(), &target.on_host),
                                     std::pair(loan.gpu_segment(), &target.on_gpu)}) {
    if (id == 0) continue;
    RDMAD_ASSIGN_OR_RETURN(const auto mapping, MapSegment(id, Access::kReadWrite));
    std::string unpinned;
    *location = {mapping->data(), mapping->Reach(0, mapping->size_bytes(), unpinned)};
    mappings.push_back(mapping);
  }
  RDMAD_ASSIGN_OR_RETURN(const auto shards, Check(weights));
  push::PartWriter writer(target, cluster_.runtime.compute_pool(), shards, options.world_size > 1);
  was_arranged_ = !loan.arrangement().empty();
  if (was_arranged_) {
    v1::Arrangement arrangement;
    RDMAD_RETURN_IF_ERROR(Download(loan.arrangement(), arrangement));
    RDMAD_RETURN_IF_ERROR(writer.Arrange(shards, arrangement, nullptr));
  } else {
    RDMAD_RETURN_IF_ERROR(writer.Append(shards, nullptr).status());
  }
  seals_[loan.push()].set_gpu_bytes(gpu_bytes_ = target.gpu_bytes);
  if (hashes) RDMAD_RETURN_IF_ERROR(writer.Finish(seals_[loan.push()]));
  return loan.push();
}

absl::Status SimClient::ShareMaxima(uint64_t push, const v1::CutBoxes& batch) {
  v1::ShareMaximaRequest request;
  request.set_push(push);
  *request.mutable_batch() = batch;
  return Call<v1::ShareMaximaResponse>(request).status();
}

absl::StatusOr<std::vector<uint32_t>> SimClient::WaitMaxima(uint64_t push, uint32_t batch) {
  v1::WaitMaximaRequest request;
  request.set_push(push);
  request.set_batch(batch);
  request.set_wait_seconds(kPatienceSeconds);
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::WaitMaximaResponse>(request));
  if (response.pending()) return absl::UnknownError("it is pending");
  return std::vector(response.maxima().begin(), response.maxima().end());
}

absl::StatusOr<std::vector<uint64_t>> SimClient::SealAndList(uint64_t push) {
  v1::EndPushRequest request = std::move(seals_[push]);
  seals_.erase(push);
  request.set_push(push);
  RDMAD_ASSIGN_OR_RETURN(const auto ended, Call<v1::EndPushResponse>(request));
  return std::vector(ended.decided().begin(), ended.decided().end());
}

absl::StatusOr<uint64_t> SimClient::Push(const RankWeights& weights, const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const uint64_t push, BeginPush(weights, options));
  RDMAD_RETURN_IF_ERROR(Seal(push));
  return push;
}

absl::Status SimClient::WaitCommitted(uint64_t push) {
  v1::WaitCommitRequest request;
  request.set_push(push);
  request.set_wait_seconds(kPatienceSeconds);
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::WaitCommitResponse>(request));
  if (response.has_pending()) return absl::UnknownError(response.pending());
  return session::ToStatus(response.failure());
}

absl::Status SimClient::PushAndCommit(const RankWeights& weights, const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const uint64_t push, Push(weights, options));
  return WaitCommitted(push);
}

bool SimClient::Scribble() {
  const absl::StatusOr<Mapping> segment = Map(pushed_segment_, Access::kReadWrite);
  if (segment.ok()) std::memset(segment->data(), 0, segment->size_bytes());
  return segment.ok();
}

v1::VersionQuery SimClient::Query(const PullOptions& options) const {
  v1::VersionQuery query;
  *query.mutable_name() = name_;
  if (options.version) query.set_version(*options.version);
  if (options.run) query.set_run(*options.run);
  if (history_) *query.mutable_history() = history_->AsReader();
  query.set_observer(options.observer);
  query.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  return query;
}

absl::StatusOr<uint64_t> SimClient::Stage(const RankWeights& into, const PullOptions& options) {
  v1::StageRequest request;
  NameGpu(request);
  *request.mutable_query() = Query(options);
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(), UploadLayout(into));
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::StageResponse>(request));
  return response.stage();
}

absl::StatusOr<v1::Staged> SimClient::WaitStaged(uint64_t stage) {
  v1::WaitStagedRequest request;
  request.set_stage(stage);
  request.set_wait_seconds(kPatienceSeconds);
  const absl::Time give_up = cluster_.runtime.Now() + absl::Seconds(kPatienceSeconds);
  while (cluster_.runtime.Now() < give_up) {
    RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::WaitStagedResponse>(request));
    if (response.has_failure()) return session::ToStatus(response.failure());
    if (!response.has_staged()) continue;
    if (history_) history_->OnStaged(response.staged());
    return response.staged();
  }
  throw std::runtime_error("a stage outlived its deadline");
}

absl::Status SimClient::Install(const v1::Staged& staged, const RankWeights& into) {
  v1::InstallPlan plan;
  RDMAD_RETURN_IF_ERROR(Download(staged.plan(), plan));
  const auto map = [this](uint64_t segment) { return MapSegment(segment, Access::kReadOnly); };
  RDMAD_ASSIGN_OR_RETURN(const auto memory, pull::StagedMemory::Map(staged, map));
  RDMAD_ASSIGN_OR_RETURN(const auto shards, Check(into));
  RDMAD_ASSIGN_OR_RETURN(const auto install, pull::Install::Prepare(plan, memory.sources, shards));
  gpu_bytes_ = install.gpu_bytes();
  if (history_) history_->OnInstalled(staged.run(), staged.version(), staged.sequence());
  return install.copies().Run(cluster_.runtime.compute_pool());
}

void SimClient::Release(uint64_t stage, bool installed) {
  v1::ReleaseRequest request;
  request.set_installed(installed);
  request.set_stage(stage);
  Call<v1::ReleaseResponse>(request).IgnoreError();
}

absl::StatusOr<v1::Staged> SimClient::Finish(uint64_t stage, const RankWeights& into) {
  const absl::StatusOr<v1::Staged> staged = WaitStaged(stage);
  const absl::Status installed = staged.ok() ? Install(*staged, into) : staged.status();
  Release(stage, installed.ok());
  return installed.ok() ? staged : installed;
}

absl::StatusOr<v1::Staged> SimClient::Pull(const RankWeights& into, const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const uint64_t stage, Stage(into, options));
  return Finish(stage, into);
}

absl::StatusOr<uint64_t> SimClient::Subscribe(const RankWeights& into,
                                              const SubscribeOptions& options) {
  v1::SubscribeRequest request;
  NameGpu(request);
  *request.mutable_name() = name_;
  request.set_group(options.group);
  request.set_rank(options.rank);
  request.set_size(options.size);
  if (options.run) request.set_run(*options.run);
  if (history_) *request.mutable_history() = history_->AsReader();
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(), UploadLayout(into));
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::SubscribeResponse>(request));
  return response.subscription();
}

absl::StatusOr<uint64_t> SimClient::NextUpdate(uint64_t subscription, absl::Duration wait) {
  v1::NextUpdateRequest request;
  request.set_subscription(subscription);
  request.set_wait_seconds(absl::ToDoubleSeconds(wait));
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::NextUpdateResponse>(request));
  if (response.has_failure()) return session::ToStatus(response.failure());
  if (response.has_pending()) return absl::DeadlineExceededError(response.pending());
  return response.stage();
}

absl::StatusOr<uint64_t> SimClient::Pin(const PullOptions& options) {
  v1::PinRequest request;
  *request.mutable_query() = Query(options);
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::PinResponse>(request));
  return response.pin();
}

absl::Status SimClient::WaitInstalled(uint64_t version, const WaitInstalledOptions& options) {
  v1::WaitInstalledRequest request;
  *request.mutable_name() = name_;
  request.set_version(version);
  for (const std::string& group : options.groups) request.add_groups(group);
  request.set_count(options.count);
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  return cluster_.Call<v1::WaitInstalledResponse>(*node_, request).status();
}

absl::StatusOr<std::string> SimClient::UploadLayout(const RankWeights& weights) {
  RDMAD_ASSIGN_OR_RETURN(const auto shards, tensors::CheckShards(weights.shards()));
  v1::UploadRequest request;
  request.set_chunk(tensors::SerialiseLayout(shards));
  request.set_last(true);
  RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::UploadResponse>(request));
  return response.document();
}

absl::Status SimClient::Download(const std::string& id, google::protobuf::Message& document) {
  v1::DownloadRequest request;
  request.set_document(id);
  RDMAD_ASSIGN_OR_RETURN(const auto response, cluster_.Call<v1::DownloadResponse>(*node_, request));
  return document.ParseFromString(response.chunk()) ? absl::OkStatus()
                                                    : Internal("a malformed document");
}

absl::StatusOr<std::vector<tensors::LocalShard>> SimClient::Check(
    const RankWeights& weights) const {
  RDMAD_ASSIGN_OR_RETURN(auto shards, tensors::CheckShards(weights.shards()));
  for (tensors::LocalShard& shard : shards) shard.place = {gpu_.get(), /*on_host=*/gpu_ == nullptr};
  return shards;
}

absl::StatusOr<DescriptorMessage> SimClient::Open(uint64_t segment, Access access) {
  v1::MapRequest request;
  request.set_segment(segment);
  request.set_writable(access == Access::kReadWrite);
  return cluster_.Await<DescriptorMessage>([&](Reply<DescriptorMessage> reply) {
    node_->memory.Send(&Memory::Map, session_, request, std::move(reply));
  });
}

absl::StatusOr<session::MappingRef> SimClient::MapSegment(uint64_t segment, Access access) {
  RDMAD_ASSIGN_OR_RETURN(const DescriptorMessage answer, Open(segment, access));
  v1::MapResponse described;
  RDMAD_CHECK(described.ParseFromString(answer.payload));
  if (!described.error().empty()) return Internal("%s", described.error());
  return session::MappedSegment::Make(described, answer.descriptor.get(), access, gpu_.get());
}

absl::StatusOr<Mapping> SimClient::Map(uint64_t segment, Access access) {
  RDMAD_ASSIGN_OR_RETURN(const DescriptorMessage answer, Open(segment, access));
  return Mapping::Of(answer.descriptor.get(), access);
}

absl::StatusOr<Mapping> SimClient::MapToDamage(uint64_t segment) {
  RDMAD_ASSIGN_OR_RETURN(const DescriptorMessage answer, Open(segment, Access::kReadOnly));
  const UniqueFd& file = answer.descriptor;
  const UniqueFd writable(open(absl::StrCat("/proc/self/fd/", file.get()).c_str(), O_RDWR));
  return Mapping::Of(writable.get(), Access::kReadWrite);
}

}  // namespace rdmad::test
