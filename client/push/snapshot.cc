#include "client/push/snapshot.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/push/identity.h"
#include "client/push/pooled_maxima.h"
#include "client/tensors/fp8_shards.h"
#include "common/environment.h"
#include "common/text.h"

namespace rdmad::push {
namespace {

constexpr size_t kMaxReasonBytes = 1024;

absl::StatusOr<std::string> SerialiseMetadata(const std::map<std::string, std::string>& metadata) {
  v1::Metadata message;
  for (const auto& [key, value] : metadata) {
    RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("metadata key", key));
    RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("metadata value", value));
    v1::Metadata::Entry& entry = *message.add_entries();
    entry.set_key(key);
    entry.set_value(value);
  }
  return message.SerializeAsString();
}

absl::StatusOr<std::string> SerialiseAliases(const std::map<std::string, std::string>& aliases) {
  v1::Layout layout;
  for (const auto& [name, target] : aliases) {
    RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("alias", name));
    RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("alias target", target));
    v1::Alias& alias = *layout.add_aliases();
    alias.set_name(name);
    alias.set_target(target);
  }
  return layout.SerializeAsString();
}

absl::StatusOr<v1::BeginPushResponse> Borrow(session::Connection& connection,
                                             session::ModelHistory& model,
                                             const tensors::ShardSet& set,
                                             const PushOptions& options, bool can_arrange) {
  v1::BeginPushRequest request;
  request.set_can_arrange(can_arrange);
  request.set_gpu(set.home.uuid());
  set.home.TellOfGpu(request);
  request.set_session(connection.session());
  *request.mutable_name() = model.name();
  *request.mutable_trainer() = model.AsTrainer();
  RDMAD_RETURN_IF_ERROR(IdentifyJob(options, *request.mutable_trainer()));
  request.set_force(options.force);
  request.set_run(options.run.empty() ? GetVariable("RDMAD_RUN") : options.run);
  if (options.version) request.set_version(*options.version);
  request.set_rank(options.rank);
  request.set_world_size(options.world_size);
  request.set_keep(options.keep);
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("run label", request.run()));
  RDMAD_ASSIGN_OR_RETURN(const std::string aliases, SerialiseAliases(options.aliases));
  const std::string layout = set.layout + aliases;
  RDMAD_ASSIGN_OR_RETURN(const std::string metadata, SerialiseMetadata(options.metadata));

  return session::WithDocuments([&](bool again) -> absl::StatusOr<v1::BeginPushResponse> {
    RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(), connection.Upload(layout, again));
    if (options.rank == 0 && !metadata.empty()) {
      RDMAD_ASSIGN_OR_RETURN(*request.mutable_metadata(), connection.Upload(metadata, again));
    }
    return connection.CallInterruptibly<v1::BeginPushResponse>(request, options.timeout);
  });
}

}  // namespace

OpenPart::OpenPart(std::shared_ptr<session::Connection> connection, v1::BeginPushResponse loan,
                   std::string model, absl::Duration timeout)
    : connection_(std::move(connection)),
      loan_(std::move(loan)),
      model_(std::move(model)),
      timeout_(timeout) {}

OpenPart::~OpenPart() { GiveUp("its push was interrupted"); }

absl::StatusOr<std::unique_ptr<OpenPart>> OpenPart::Begin(
    std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
    const tensors::ShardSet& set, const PushOptions& options, bool can_arrange) {
  RDMAD_ASSIGN_OR_RETURN(v1::BeginPushResponse loan,
                         Borrow(*connection, model, set, options, can_arrange));
  model.OnPushBegun(loan, options.publication);
  std::unique_ptr<OpenPart> part(
      new OpenPart(std::move(connection), std::move(loan), model.name().model(), options.timeout));
  const absl::StatusOr<PartWriter::Target> target = part->Map(set);
  if (!target.ok()) {
    part->GiveUp(target.status().message());
    return target.status();
  }
  part->writer_.emplace(*target, part->connection_->copy_threads(), set.shards,
                        options.world_size > 1);
  part->fp8_asked_ = options.expect_fp8;
  part->fp8_made_ = std::ranges::any_of(
      set.shards, [](const tensors::LocalShard& shard) { return shard.fp8.has_value(); });
  return part;
}

absl::StatusOr<PartWriter::Target> OpenPart::Map(const tensors::ShardSet& set) {
  session::SegmentMapper& mapper = connection_->mapper();
  std::string fault = set.home.host_staging;
  PartWriter::Target target = {loan_.size_bytes(), loan_.gpu_bytes()};
  if (loan_.arrangement().empty() && target.gpu_bytes < target.size_bytes) {
    target.gpu_bytes = PartWriter::ChooseGpuBytes(set.shards, target.gpu_bytes);
  }
  if (target.gpu_bytes > 0) {
    auto mapped = mapper.Map(loan_.gpu_segment(), Access::kReadWrite, set.home.gpu);
    if (absl::IsUnimplemented(mapped.status())) {
      fault = session::ExplainUnshared(mapped.status());
      target.gpu_bytes = 0;
    } else {
      RDMAD_ASSIGN_OR_RETURN(on_gpu_, std::move(mapped));
      target.on_gpu = {on_gpu_->data(), on_gpu_->Reach(0, target.gpu_bytes, fault)};
    }
  }
  if (target.gpu_bytes == 0 || target.gpu_bytes < target.size_bytes) {
    RDMAD_ASSIGN_OR_RETURN(on_host_, mapper.Map(loan_.segment(), Access::kReadWrite, set.home.gpu));
    target.on_host = {
        on_host_->data(),
        on_host_->Reach(target.gpu_bytes, target.size_bytes - target.gpu_bytes, fault)};
  }
  loan_.set_gpu_bytes(target.gpu_bytes);
  if (!fault.empty()) {
    loan_.set_host_staging(fault);
    loan_.set_host_staging_is_planned(false);
  }
  return target;
}

absl::Status OpenPart::WriteAll(absl::Span<const tensors::LocalShard> shards,
                                const ProgressCallback& on_progress) {
  if (loan_.arrangement().empty()) return writer_->Append(shards, on_progress).status();
  RDMAD_ASSIGN_OR_RETURN(const auto arrangement, connection_->GetArrangement(loan_.arrangement()));
  return writer_->Arrange(shards, *arrangement, on_progress);
}

absl::Status OpenPart::WriteCuts(const CutParts& cuts) {
  if (cuts.empty()) return absl::OkStatus();
  ThreadPool& threads = connection_->copy_threads();
  RDMAD_ASSIGN_OR_RETURN(const std::vector<uint32_t> own, cuts.Measure(threads));
  RDMAD_ASSIGN_OR_RETURN(const std::vector<uint32_t> pooled,
                         PoolMaxima(*connection_, loan_.push(), cuts, own));
  return cuts.Write(pooled, writer_->locations(), threads);
}

absl::StatusOr<std::shared_ptr<session::PendingCommit>> OpenPart::Seal(const CutParts& cuts) {
  v1::EndPushRequest request;
  request.set_fp8_asked(fp8_asked_);
  request.set_fp8_made(fp8_made_);
  absl::Status finished = WriteCuts(cuts);
  if (finished.ok()) finished = writer_->Finish(request);
  if (!finished.ok()) {
    GiveUp(finished.message());
    return finished;
  }
  RDMAD_ASSIGN_OR_RETURN(const v1::EndPushResponse ended, End(std::move(request)));
  return process::MakeSharedForThisProcess<session::PendingCommit>(
      connection_, loan_, ended,
      absl::StrCat("version ", loan_.version(), " of model ", Quote(model_)), timeout_);
}

absl::Status OpenPart::Withdraw() {
  v1::EndPushRequest request;
  request.set_withdraw(true);
  return End(std::move(request)).status();
}

void OpenPart::GiveUp(absl::string_view reason) {
  if (ended_) return;
  v1::EndPushRequest request;
  request.set_error(reason.empty() ? "it gave no reason"
                                   : Abbreviate(Printable(reason), kMaxReasonBytes));
  End(std::move(request)).IgnoreError();
}

absl::StatusOr<v1::EndPushResponse> OpenPart::End(v1::EndPushRequest request) {
  ended_ = true;
  request.set_session(connection_->session());
  request.set_push(loan_.push());
  return connection_->Call<v1::EndPushResponse>(request);
}

void AbortVersion(std::shared_ptr<session::Connection> connection, session::ModelHistory& model,
                  PushOptions options, absl::string_view reason) {
  if (options.world_size <= 1) return;
  options.aliases.clear();
  options.timeout = std::min(options.timeout, session::kAnswerGrace);
  // Begin an empty part, because only EndPush can carry the reason.
  const auto empty = OpenPart::Begin(std::move(connection), model, {}, options);
  if (empty.ok()) (*empty)->GiveUp(reason);
}

absl::StatusOr<std::shared_ptr<session::PendingCommit>> TakeSnapshot(
    const std::shared_ptr<session::Connection>& connection, session::ModelHistory& model,
    const tensors::ShardSet& set, const CutParts& cuts, const PushOptions& options) {
  absl::Status refusal = set.has_memory
                             ? tensors::CheckFp8Boxes(set.shards, options.world_size)
                             : InvalidArgument("wants have no memory to push; give shards");
  refusal.Update(tensors::CheckFp8Names(set.shards, options.aliases));
  if (!refusal.ok()) {
    AbortVersion(connection, model, options, refusal.message());
    return refusal;
  }
  // A Quantiser writes only whole shards, so an FP8 push cannot be arranged.
  const bool can_arrange =
      cuts.empty() && std::ranges::none_of(set.shards, &tensors::LocalShard::AwaitsFp8);
  RDMAD_ASSIGN_OR_RETURN(const auto part,
                         OpenPart::Begin(connection, model, set, options, can_arrange));
  absl::Status copied = part->WriteAll(set.shards, options.on_progress);
  if (copied.ok()) return part->Seal(cuts);
  part->GiveUp(copied.message());
  return copied;
}

}  // namespace rdmad::push
