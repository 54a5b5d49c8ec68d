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

absl::StatusOr<v1::BeginPushResponse> Begin(Connection& connection, const v1::ModelName& name,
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
    return connection.Call<v1::BeginPushResponse>(request, options.timeout);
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

absl::Status Fill(Connection& connection, uint64_t segment_id,
                  const std::vector<LocalShard>& shards, const ProgressCallback& on_progress) {
  RDMAD_ASSIGN_OR_RETURN(const MappingRef segment,
                         connection.mapper().Map(segment_id, Access::kReadWrite));
  std::vector<CopyOp> ops;
  ops.reserve(shards.size());
  uint64_t end = 0;
  uint64_t total_bytes = 0;
  for (const LocalShard& shard : shards) {
    const uint64_t start = RoundUp(end, kShardAlignmentBytes);
    if (start + shard.size_bytes() > segment->size_bytes())
      return Internal("the segment is too small");
    std::fill(segment->data() + end, segment->data() + start, std::byte{0});
    absl::StatusOr<CopyOp> op =
        PlanCopy(shard.dtype, shard.box, shard.view(), {segment->data() + start, shard.box});
    if (!op.ok()) return shard.Blame(op.status());
    ops.push_back(*std::move(op));
    end = start + shard.size_bytes();
    total_bytes += shard.size_bytes();
  }
  if (on_progress) {
    CopyWithProgress(ops, total_bytes, connection.copy_threads(), on_progress);
  } else {
    RunCopies(ops, connection.copy_threads());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<PendingCommit>> TakeSnapshot(
    const std::shared_ptr<Connection>& connection, const v1::ModelName& name,
    const std::vector<LocalShard>& shards, const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const v1::BeginPushResponse loan,
                         Begin(*connection, name, shards, options));
  const auto end = [&](absl::string_view error) {
    v1::EndPushRequest request;
    request.set_session(connection->session());
    request.set_push(loan.push());
    request.set_error(Printable(error));
    return connection->Call<v1::EndPushResponse>(request).status();
  };

  absl::Status filled;
  try {
    filled = Fill(*connection, loan.segment(), shards, options.on_progress);
  } catch (...) {  // The caller's callback threw, or memory ran out.
    end("its push was interrupted").IgnoreError();
    throw;
  }
  const absl::Status ended = end(filled.message());
  RDMAD_RETURN_IF_ERROR(filled);
  RDMAD_RETURN_IF_ERROR(ended);
  return MakeSharedForThisProcess<PendingCommit>(
      connection, loan.push(), loan.version(),
      absl::StrCat("version ", loan.version(), " of model ", Quote(name.model())), options.timeout);
}

}  // namespace rdmad::internal
