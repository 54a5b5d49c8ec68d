#include "client/pull/verification.h"

#include <set>

#include "client/process/interruption.h"
#include "client/tensors/copies.h"
#include "client/tensors/ties.h"
#include "kernels/digest.h"

namespace rdmad::pull {
namespace {

// `buffer` is scratch space for a shard that is strided, cast or on a GPU.
absl::StatusOr<uint64_t> DigestShard(const tensors::LocalShard& shard,
                                     std::vector<std::byte>& buffer, ThreadPool& threads) {
  if (shard.size_bytes() == 0) return 0;
  const std::byte* dense = shard.data;
  if (!shard.place.on_host || !shard.strides.empty() || shard.cast_from) {
    buffer.resize(std::max<size_t>(buffer.size(), shard.size_bytes()));
    RDMAD_ASSIGN_OR_RETURN(const CopyOp op, shard.PlanCopyTo(buffer.data()));
    RDMAD_RETURN_IF_ERROR(tensors::RunCopy(op, shard.place, {}, threads));
    dense = buffer.data();
  }
  return DigestOf(shard.dtype, shard.global_shape, shard.box, dense);
}

}  // namespace

absl::StatusOr<v1::Digests> AskForDigests(session::Connection& daemon,
                                          const v1::VersionQuery& query,
                                          const std::string& layout) {
  v1::DigestRequest request;
  *request.mutable_query() = query;
  RDMAD_ASSIGN_OR_RETURN(
      const auto response,
      session::WithDocuments([&](bool again) -> absl::StatusOr<v1::DigestResponse> {
        RDMAD_ASSIGN_OR_RETURN(*request.mutable_layout(), daemon.Upload(layout, again));
        return daemon.CallInterruptibly<v1::DigestResponse>(request,
                                                            absl::Seconds(query.timeout_seconds()));
      }));
  v1::Digests digests;
  RDMAD_RETURN_IF_ERROR(daemon.Download(response.digests(), digests));
  return digests;
}

absl::StatusOr<std::vector<std::string>> FindDifferences(
    session::Connection& daemon, const v1::VersionQuery& query,
    const std::vector<tensors::LocalShard>& shards) {
  if (shards.empty()) {
    return InvalidArgument("there are no tensors to check; look for an iterator that was used up");
  }
  RDMAD_RETURN_IF_ERROR(tensors::CheckGpuMemory(shards));
  std::string layout = tensors::SerialiseLayout(shards) + tensors::SerialiseTies(shards);
  v1::Layout flags;
  flags.set_skip_missing(true);
  layout += flags.SerializeAsString();
  RDMAD_ASSIGN_OR_RETURN(const v1::Digests theirs, AskForDigests(daemon, query, layout));
  if (std::cmp_not_equal(theirs.digests_size(), shards.size())) {
    return Internal("the daemon's digests do not fit the shards");
  }

  const std::set<int> missing(theirs.missing().begin(), theirs.missing().end());
  std::vector<std::string> names;
  std::set<std::string> named;
  std::vector<std::byte> buffer;
  for (int i = 0; i < theirs.digests_size(); ++i) {
    RDMAD_RETURN_IF_ERROR(process::CheckNotInterrupted());
    RDMAD_ASSIGN_OR_RETURN(const uint64_t ours,
                           DigestShard(shards[i], buffer, daemon.copy_threads()));
    const bool differs = missing.contains(i) || ours != theirs.digests(i);
    if (differs && named.insert(shards[i].name).second) names.push_back(shards[i].name);
  }
  return names;
}

}  // namespace rdmad::pull
