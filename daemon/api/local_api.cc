#include "daemon/api/local_api.h"

#include <algorithm>
#include <utility>

#include "common/names.h"
#include "daemon/api/listing.h"
#include "daemon/api/node.h"
#include "daemon/api/removal.h"
#include "daemon/api/timeline.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/roster.h"
#include "daemon/catalog/summary.h"
#include "daemon/plan/documents.h"
#include "daemon/pull/pull_service.h"
#include "daemon/push/pushes.h"

namespace rdmad::api {
namespace {

absl::StatusOr<std::string> ParseNamespace(const v1::ModelName& name) {
  if (name.name_space().empty()) return "default";
  RDMAD_RETURN_IF_ERROR(CheckName("namespace", name.name_space()));
  return name.name_space();
}

absl::StatusOr<ModelKey> ParseModel(const v1::ModelName& name) {
  RDMAD_RETURN_IF_ERROR(CheckCompoundName("model name", name.model()));
  RDMAD_ASSIGN_OR_RETURN(std::string name_space, ParseNamespace(name));
  return ModelKey{std::move(name_space), name.model()};
}

absl::StatusOr<std::string> ParseGpu(const std::string& uuid) {
  if (!uuid.empty()) RDMAD_RETURN_IF_ERROR(CheckName("GPU's UUID", uuid));
  return uuid;
}

// A negative or NaN wait means no wait.
absl::Duration ParseWait(double seconds) {
  return seconds > 0 ? std::min(absl::Seconds(seconds), kMaxTimeout) : absl::ZeroDuration();
}

absl::StatusOr<absl::Duration> ParseTimeout(double seconds) {
  if (seconds > 0) return ParseWait(seconds);
  return InvalidArgument("the timeout is %g seconds; give one above zero", seconds);
}

absl::Status CheckRun(const std::string& run) {
  return run.empty() ? absl::OkStatus() : CheckCompoundName("run label", run);
}

// For a v1::VersionQuery, or a message that has the same fields for the newest version.
template <typename Message>
absl::StatusOr<pull::VersionQuery> ParseNewest(const Message& message) {
  pull::VersionQuery query = {.history = message.history()};
  RDMAD_ASSIGN_OR_RETURN(query.model, ParseModel(message.name()));
  RDMAD_ASSIGN_OR_RETURN(query.timeout, ParseTimeout(message.timeout_seconds()));
  RDMAD_RETURN_IF_ERROR(CheckRun(message.run()));
  if (message.has_run()) query.run = message.run();
  if (query.history.lives_size() > kMaxLivesInHistory) {
    return InvalidArgument("the history has %d lives; give the latest %d at most",
                           query.history.lives_size(), kMaxLivesInHistory);
  }
  return query;
}

absl::StatusOr<pull::VersionQuery> ParseQuery(const v1::VersionQuery& message) {
  RDMAD_ASSIGN_OR_RETURN(pull::VersionQuery query, ParseNewest(message));
  if (message.has_version()) query.version = message.version();
  query.observer = message.observer();
  query.stop_at_warning = message.stop_at_warning();
  return query;
}

absl::StatusOr<push::Claim> ParseClaim(const v1::BeginPushRequest& request) {
  push::Claim claim = {.trainer = request.trainer(),
                       .label = request.run(),
                       .rank = request.rank(),
                       .world_size = request.world_size(),
                       .force = request.force()};
  if (request.has_version()) claim.version = request.version();
  if (claim.trainer.process() == 0) claim.trainer.set_process(request.session());
  RDMAD_RETURN_IF_ERROR(CheckRun(claim.label));
  RDMAD_RETURN_IF_ERROR(CheckRun(claim.trainer.run()));
  for (const std::string& text :
       {claim.trainer.job(), claim.trainer.launch(), claim.trainer.user()}) {
    if (text.size() <= kMaxIdentityBytes) continue;
    return InvalidArgument("%s is too long to name a job or a user; use at most %d bytes",
                           Quote(text), kMaxIdentityBytes);
  }
  if (claim.world_size < 1 || claim.world_size > kMaxWorldSize) {
    return InvalidArgument("the world size is %d; give one from 1 to %d", claim.world_size,
                           kMaxWorldSize);
  }
  if (claim.rank < 0 || claim.rank >= claim.world_size) {
    return InvalidArgument("the rank is %d; with world size %d, give one from 0 to %d", claim.rank,
                           claim.world_size, claim.world_size - 1);
  }
  return claim;
}

absl::StatusOr<push::PushSpec> ParsePush(const v1::BeginPushRequest& request,
                                         const NodeConfig& config) {
  push::PushSpec spec = {.session = SessionId{request.session()},
                         .mortal = request.has_trainer() && !request.trainer().publisher(),
                         .layout = request.layout(),
                         .metadata = request.metadata(),
                         .keep = request.keep() == 0 ? config.keep : request.keep(),
                         .can_arrange = request.can_arrange()};
  RDMAD_ASSIGN_OR_RETURN(spec.model, ParseModel(request.name()));
  RDMAD_ASSIGN_OR_RETURN(spec.timeout, ParseTimeout(request.timeout_seconds()));
  RDMAD_ASSIGN_OR_RETURN(spec.gpu, ParseGpu(request.gpu()));
  RDMAD_ASSIGN_OR_RETURN(spec.claim, ParseClaim(request));
  if (spec.keep < 1 || spec.keep > kMaxKeep) {
    return InvalidArgument("keep is %d; give a number from 1 to %d", spec.keep, kMaxKeep);
  }
  return spec;
}

absl::StatusOr<pull::SubscriptionSpec> ParseSubscription(const v1::SubscribeRequest& request) {
  pull::SubscriptionSpec spec = {.rank = request.rank(), .size = request.size()};
  RDMAD_ASSIGN_OR_RETURN(spec.newest, ParseNewest(request));
  RDMAD_ASSIGN_OR_RETURN(spec.gpu, ParseGpu(request.gpu()));
  spec.key = spec.newest.model;
  spec.key.group = request.group();
  if (spec.key.group.empty()) {
    if (spec.size == 0) spec.size = 1;
    if (spec.size == 1 && spec.rank == 0) return spec;
    return InvalidArgument("a rank and a size are for a group; name one for this replica");
  }
  RDMAD_RETURN_IF_ERROR(CheckName("group name", spec.key.group));
  if (spec.size < 1 || spec.size > kMaxGroupSize) {
    return InvalidArgument("the group's size is %d; give one from 1 to %d", spec.size,
                           kMaxGroupSize);
  }
  if (spec.rank < 0 || spec.rank >= spec.size) {
    return InvalidArgument("the rank is %d; in a group of %d, give one from 0 to %d", spec.rank,
                           spec.size, spec.size - 1);
  }
  return spec;
}

absl::StatusOr<pull::InstallQuery> ParseInstallQuery(const v1::WaitInstalledRequest& request) {
  pull::InstallQuery query = {.version = request.version(),
                              .groups = {request.groups().begin(), request.groups().end()},
                              .count = request.count()};
  RDMAD_ASSIGN_OR_RETURN(query.model, ParseModel(request.name()));
  RDMAD_ASSIGN_OR_RETURN(query.timeout, ParseTimeout(request.timeout_seconds()));
  RDMAD_RETURN_IF_ERROR(CheckRun(request.run()));
  RDMAD_RETURN_IF_ERROR(CheckRun(request.trainer().run()));
  if (request.trainer().has_run()) query.run = request.trainer().run();
  if (request.has_run()) query.run = request.run();
  query.process = request.trainer().process();
  query.pushed_life = request.trainer().life();
  for (const std::string& group : query.groups)
    RDMAD_RETURN_IF_ERROR(CheckName("group name", group));
  if (!query.groups.empty() && query.count > query.groups.size()) {
    return InvalidArgument("count is %d, but only %d groups are named; lower it, or name more",
                           query.count, query.groups.size());
  }
  return query;
}

// Call before posting the request itself, so that Memory has the GPU's state when it is asked to
// allocate.
template <typename Request>
void TellOfGpu(const NodeHandle& node, const Request& request) {
  if (!request.has_gpu_state()) return;
  node.memory.Send(&memory::Memory::OnGpuState, SessionId{request.session()}, request.gpu_state());
}

}  // namespace

void Serve(const NodeHandle& node, v1::UploadRequest request, Reply<v1::UploadResponse> reply) {
  node.documents.Send(&plan::Documents::Upload, std::move(request), std::move(reply));
}

void Serve(const NodeHandle& node, v1::DownloadRequest request, Reply<v1::DownloadResponse> reply) {
  node.documents.Send(&plan::Documents::Download, std::move(request), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::BeginPushRequest& request,
           Reply<v1::BeginPushResponse> reply) {
  absl::StatusOr<push::PushSpec> spec = ParsePush(request, node.config);
  if (!spec.ok()) return reply(spec.status());
  TellOfGpu(node, request);
  node.pushes.Send(&push::Pushes::Begin, *std::move(spec), std::move(reply));
}

void Serve(const NodeHandle& node, v1::ShareMaximaRequest request,
           Reply<v1::ShareMaximaResponse> reply) {
  node.pushes.Send(&push::Pushes::ShareMaxima, std::move(request), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::WaitMaximaRequest& request,
           Reply<v1::WaitMaximaResponse> reply) {
  node.pushes.Send(&push::Pushes::WaitMaxima, SessionId{request.session()}, request.push(),
                   request.batch(), ParseWait(request.wait_seconds()), std::move(reply));
}

void Serve(const NodeHandle& node, v1::EndPushRequest request, Reply<v1::EndPushResponse> reply) {
  node.pushes.Send(&push::Pushes::End, std::move(request), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::WaitCommitRequest& request,
           Reply<v1::WaitCommitResponse> reply) {
  node.pushes.Send(&push::Pushes::Wait, SessionId{request.session()}, request.push(),
                   ParseWait(request.wait_seconds()), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::StageRequest& request,
           Reply<v1::StageResponse> reply) {
  absl::StatusOr<pull::VersionQuery> query = ParseQuery(request.query());
  if (!query.ok()) return reply(query.status());
  absl::StatusOr<std::string> gpu = ParseGpu(request.gpu());
  if (!gpu.ok()) return reply(gpu.status());
  TellOfGpu(node, request);
  node.pull_service.Send(&pull::PullService::BeginStage, SessionId{request.session()},
                         *std::move(query), request.layout(), *std::move(gpu), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::WaitStagedRequest& request,
           Reply<v1::WaitStagedResponse> reply) {
  TellOfGpu(node, request);
  node.pull_service.Send(&pull::PullService::Wait, SessionId{request.session()}, request.stage(),
                         ParseWait(request.wait_seconds()), request.on_host(), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::ReleaseRequest& request,
           Reply<v1::ReleaseResponse> reply) {
  std::optional<pull::PullRequest::Install> install;
  if (request.installed())
    install = {ParseWait(request.install_seconds()), ParseWait(request.install_age_seconds())};
  node.pull_service.Send(&pull::PullService::Release, SessionId{request.session()}, request.stage(),
                         install, request.keep(), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::SubscribeRequest& request,
           Reply<v1::SubscribeResponse> reply) {
  absl::StatusOr<pull::SubscriptionSpec> spec = ParseSubscription(request);
  if (!spec.ok()) return reply(spec.status());
  TellOfGpu(node, request);
  node.pull_service.Send(&pull::PullService::Subscribe, SessionId{request.session()},
                         *std::move(spec), request.layout(), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::NextUpdateRequest& request,
           Reply<v1::NextUpdateResponse> reply) {
  node.pull_service.Send(&pull::PullService::NextUpdate, SessionId{request.session()},
                         request.subscription(), ParseWait(request.wait_seconds()),
                         std::move(reply));
}

void Serve(const NodeHandle& node, const v1::DescribeRequest& request,
           Reply<v1::DescribeResponse> reply) {
  absl::StatusOr<pull::VersionQuery> query = ParseQuery(request.query());
  if (!query.ok()) return reply(query.status());
  query->wants_whole = true;
  node.pull_service.Send(&pull::PullService::Describe, *std::move(query), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::DigestRequest& request,
           Reply<v1::DigestResponse> reply) {
  absl::StatusOr<pull::VersionQuery> query = ParseQuery(request.query());
  if (!query.ok()) return reply(query.status());
  query->observer = true;  // It installs nothing.
  node.pull_service.Send(&pull::PullService::Digest, *std::move(query), request.layout(),
                         std::move(reply));
}

void Serve(const NodeHandle& node, const v1::ListVersionsRequest& request,
           Reply<v1::ListVersionsResponse> reply) {
  absl::StatusOr<std::string> name_space = ParseNamespace(request.name());
  if (!name_space.ok()) return reply(name_space.status());
  ListVersions(node, request.all_namespaces() ? "" : *name_space, request.name().model(),
               std::move(reply));
}

void Serve(const NodeHandle& node, const v1::PinRequest& request, Reply<v1::PinResponse> reply) {
  absl::StatusOr<pull::VersionQuery> query = ParseQuery(request.query());
  if (!query.ok()) return reply(query.status());
  node.pull_service.Send(&pull::PullService::BeginPin, SessionId{request.session()},
                         *std::move(query), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::ListReadersRequest& request,
           Reply<v1::ListReadersResponse> reply) {
  const absl::StatusOr<ModelKey> key = ParseModel(request.name());
  if (!key.ok()) return reply(key.status());
  auto list = [&node,
               reply = std::move(reply)](const absl::StatusOr<catalog::ModelView>& view) mutable {
    // A node that is cut off must fail, since its stale list would pass for what the readers serve
    // now.
    if (!view.ok() || !view->catalog.ok()) return reply(view.ok() ? view->catalog : view.status());
    v1::ListReadersResponse response;
    for (auto& reader : catalog::ListReaders(*view, node.clock.NowMicros())) {
      *response.add_readers() = std::move(reader);
    }
    reply(std::move(response));
  };
  node.catalog.Send(&catalog::Catalog::ReadHoldings, *key,
                    Reply<catalog::ModelView>(std::move(list)));
}

void Serve(const NodeHandle& node, const v1::WaitInstalledRequest& request,
           Reply<v1::WaitInstalledResponse> reply) {
  absl::StatusOr<pull::InstallQuery> query = ParseInstallQuery(request);
  if (!query.ok()) return reply(query.status());
  node.pull_service.Send(&pull::PullService::WaitInstalled, *std::move(query), std::move(reply));
}

void Serve(const NodeHandle& node, const v1::LeaveRequest& request,
           Reply<v1::LeaveResponse> reply) {
  node.pull_service.Send(&pull::PullService::OnLeft, SessionId{request.session()});
  node.roster.Send(&catalog::Roster::Leave, request, std::move(reply));
}

void Serve(const NodeHandle& node, const v1::RemoveRequest& request,
           Reply<v1::RemoveResponse> reply) {
  const absl::StatusOr<ModelKey> key = ParseModel(request.name());
  if (!key.ok()) return reply(key.status());
  Remove(node, *key, request.has_version() ? std::optional(request.version()) : std::nullopt,
         std::move(reply));
}

void Serve(const NodeHandle& node, const v1::GetStatusRequest& /*request*/,
           Reply<v1::GetStatusResponse> reply) {
  node.node.Send(&Node::GetStatus, std::move(reply));
}

void Serve(const NodeHandle& node, const v1::GetTimelineRequest& request,
           Reply<v1::GetTimelineResponse> reply) {
  const absl::StatusOr<ModelKey> key = ParseModel(request.name());
  if (!key.ok()) return reply(key.status());
  GatherTimeline(node, *key,
                 request.has_version() ? std::optional(request.version()) : std::nullopt,
                 std::move(reply));
}

void Serve(const NodeHandle& node, const v1::ListDevicesRequest& /*request*/,
           Reply<v1::ListDevicesResponse> reply) {
  node.fabric.Send(&fabric::Fabric::ListDevices, std::move(reply));
}

void Serve(const NodeHandle& node, const v1::ListPeersRequest& /*request*/,
           Reply<v1::ListPeersResponse> reply) {
  node.fabric.Send(&fabric::Fabric::ListPeers, std::move(reply));
}

void Serve(const NodeHandle& node, const v1::TestPeerRequest& request,
           Reply<v1::TestPeerResponse> reply) {
  node.fabric.Send(&fabric::Fabric::TestPeer, request.peer(),
                   std::min(ParseWait(request.measure_seconds()), kMaxMeasureTime),
                   std::move(reply));
}

void Serve(const NodeHandle& node, const v1::TestGpusRequest& /*request*/,
           Reply<v1::TestGpusResponse> reply) {
  node.fabric.Send(&fabric::Fabric::TestGpus, std::move(reply));
}

void Serve(const NodeHandle& node, const v1::TrimRequest& /*request*/,
           Reply<v1::TrimResponse> reply) {
  auto free_spares = [&node, reply = std::move(reply)](const absl::Status&) mutable {
    node.memory.Send(&memory::Memory::Trim, std::move(reply));
  };
  node.pull_service.Send(&pull::PullService::DropIdleCopies, Reply<void>(std::move(free_spares)));
}

}  // namespace rdmad::api
