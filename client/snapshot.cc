#include "client/snapshot.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "common/text.h"

namespace rdmad::internal {
namespace {

constexpr uint64_t kProgressStepBytes = 128 * kMiB;
constexpr size_t kMaxReasonBytes = 1024;

absl::StatusOr<std::string> SerialiseMetadata(const std::map<std::string, std::string>& metadata) {
  v1::Metadata message;
  for (const auto& [key, value] : metadata) {
    RDMAD_RETURN_IF_ERROR(CheckUtf8("metadata key", key));
    RDMAD_RETURN_IF_ERROR(CheckUtf8("metadata value", value));
    v1::Metadata::Entry& entry = *message.add_entries();
    entry.set_key(key);
    entry.set_value(value);
  }
  return message.SerializeAsString();
}

absl::StatusOr<v1::BeginPushResponse> Borrow(Connection& connection, const v1::ModelName& name,
                                             const std::vector<LocalShard>& shards,
                                             const PushOptions& options) {
  v1::BeginPushRequest request;
  request.set_session(connection.session());
  *request.mutable_name() = name;
  request.set_run(options.run.empty() ? GetVariable("RDMAD_RUN") : options.run);
  if (options.version) request.set_version(*options.version);
  request.set_rank(options.rank);
  request.set_world_size(options.world_size);
  request.set_keep(options.keep);
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  RDMAD_RETURN_IF_ERROR(CheckUtf8("run label", request.run()));
  RDMAD_ASSIGN_OR_RETURN(const std::string layout, SerialiseLayout(shards, options.aliases));
  RDMAD_ASSIGN_OR_RETURN(const std::string metadata, SerialiseMetadata(options.metadata));

  return WithDocuments([&](bool again) -> absl::StatusOr<v1::BeginPushResponse> {
    RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(), connection.Upload(layout, again));
    if (options.rank == 0 && !metadata.empty()) {
      RDMAD_ASSIGN_OR_RETURN(*request.mutable_metadata(), connection.Upload(metadata, again));
    }
    return connection.CallInterruptibly<v1::BeginPushResponse>(request, options.timeout);
  });
}

void CopyWithProgress(absl::Span<const CopyOp> ops, uint64_t total_bytes, ThreadPool& threads,
                      const ProgressCallback& on_progress) {
  for (uint64_t done = 0; !ops.empty();) {
    size_t count = 0;
    for (const uint64_t goal = done + kProgressStepBytes; count < ops.size() && done < goal;) {
      done += ops[count++].TotalBytes();
    }
    RunCopies(ops.first(count), threads);
    ops.remove_prefix(count);
    on_progress(done, total_bytes);
  }
}

}  // namespace

OpenPart::OpenPart(std::shared_ptr<Connection> connection, v1::BeginPushResponse loan,
                   std::string model, absl::Duration timeout)
    : connection_(std::move(connection)),
      loan_(std::move(loan)),
      model_(std::move(model)),
      timeout_(timeout) {}

OpenPart::~OpenPart() { GiveUp("its push was interrupted"); }

absl::StatusOr<std::unique_ptr<OpenPart>> OpenPart::Begin(std::shared_ptr<Connection> connection,
                                                          const v1::ModelName& name,
                                                          const std::vector<LocalShard>& shards,
                                                          const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(v1::BeginPushResponse loan, Borrow(*connection, name, shards, options));
  return std::unique_ptr<OpenPart>(
      new OpenPart(std::move(connection), std::move(loan), name.model(), options.timeout));
}

absl::StatusOr<std::vector<std::byte*>> OpenPart::Append(absl::Span<const LocalShard> shards,
                                                         const ProgressCallback& on_progress) {
  RDMAD_ASSIGN_OR_RETURN(const MappingRef segment,
                         connection_->mapper().Map(loan_.segment(), Access::kReadWrite));
  std::vector<std::byte*> places;
  std::vector<CopyOp> ops;
  ops.reserve(shards.size());
  uint64_t total_bytes = 0;
  for (const LocalShard& shard : shards) {
    const uint64_t start = RoundUp(end_bytes_, kShardAlignmentBytes);
    if (start + shard.size_bytes() > segment->size_bytes())
      return Internal("the segment is too small");
    std::fill(segment->data() + end_bytes_, segment->data() + start, std::byte{0});
    places.push_back(segment->data() + start);
    RDMAD_ASSIGN_OR_RETURN(ops.emplace_back(), shard.PlanCopyTo(places.back()));
    end_bytes_ = start + shard.size_bytes();
    total_bytes += shard.size_bytes();
  }
  if (on_progress) {
    CopyWithProgress(ops, total_bytes, connection_->copy_threads(), on_progress);
  } else {
    RunCopies(ops, connection_->copy_threads());
  }
  return places;
}

absl::StatusOr<std::shared_ptr<PendingCommit>> OpenPart::Seal() {
  RDMAD_RETURN_IF_ERROR(End({}));
  return MakeSharedForThisProcess<PendingCommit>(
      connection_, loan_.push(), loan_.version(),
      absl::StrCat("version ", loan_.version(), " of model ", Quote(model_)), timeout_);
}

absl::Status OpenPart::Withdraw() {
  v1::EndPushRequest request;
  request.set_withdraw(true);
  return End(std::move(request));
}

void OpenPart::GiveUp(absl::string_view reason) {
  if (ended_) return;
  v1::EndPushRequest request;
  request.set_error(reason.empty() ? "it gave no reason"
                                   : Abbreviate(Printable(reason), kMaxReasonBytes));
  End(std::move(request)).IgnoreError();
}

absl::Status OpenPart::End(v1::EndPushRequest request) {
  ended_ = true;
  request.set_session(connection_->session());
  request.set_push(loan_.push());
  return connection_->Call<v1::EndPushResponse>(request).status();
}

absl::StatusOr<std::shared_ptr<PendingCommit>> TakeSnapshot(
    const std::shared_ptr<Connection>& connection, const v1::ModelName& name,
    const std::vector<LocalShard>& shards, const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto part, OpenPart::Begin(connection, name, shards, options));
  absl::Status copied = part->Append(shards, options.on_progress).status();
  if (copied.ok()) return part->Seal();
  part->GiveUp(copied.message());
  return copied;
}

}  // namespace rdmad::internal
