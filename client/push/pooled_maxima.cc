#include "client/push/pooled_maxima.h"

#include "common/status.h"

namespace rdmad::push {
namespace {

// Well below gRPC's default limit of 4 MiB for a message.
constexpr size_t kMaximaBatchBytes = 1 * kMiB;

// Sends the maxima in batches, and returns the number of batches.
absl::StatusOr<uint32_t> ShareMaxima(session::Connection& connection, uint64_t push,
                                     const CutParts& cuts, absl::Span<const uint32_t> own) {
  v1::ShareMaximaRequest request;
  request.set_session(connection.session());
  request.set_push(push);
  uint32_t batches = 0;
  for (auto part = cuts.parts().begin(); part != cuts.parts().end(); ++batches) {
    request.mutable_batch()->Clear();
    for (size_t bytes = 0; part != cuts.parts().end() && bytes < kMaximaBatchBytes; ++part) {
      const tensors::LocalShard& source = part->source;
      v1::CutBox& box = *request.mutable_batch()->add_boxes();
      box.set_name(source.name);
      box.mutable_shape()->Add(source.global_shape.begin(), source.global_shape.end());
      WriteBox(source.box, box);
      box.set_one_scale(source.fp8 == Fp8Scale::kPerTensor);
      box.mutable_maxima()->Add(own.begin(), own.begin() + part->scale_count);
      own.remove_prefix(part->scale_count);
      bytes += box.ByteSizeLong();
    }
    RDMAD_RETURN_IF_ERROR(connection.Call<v1::ShareMaximaResponse>(request).status());
  }
  return batches;
}

}  // namespace

absl::StatusOr<std::vector<uint32_t>> PoolMaxima(session::Connection& connection, uint64_t push,
                                                 const CutParts& cuts,
                                                 absl::Span<const uint32_t> own) {
  // Send every batch before waiting for any. Ranks batch their boxes differently, and could
  // deadlock.
  RDMAD_ASSIGN_OR_RETURN(const uint32_t batches, ShareMaxima(connection, push, cuts, own));
  v1::WaitMaximaRequest request;
  request.set_session(connection.session());
  request.set_push(push);
  request.set_wait_seconds(absl::ToDoubleSeconds(session::kLongestPoll));
  std::vector<uint32_t> pooled;
  while (request.batch() < batches) {
    RDMAD_ASSIGN_OR_RETURN(
        const auto response,
        connection.CallInterruptibly<v1::WaitMaximaResponse>(request, session::kLongestPoll));
    if (response.pending()) continue;
    pooled.insert(pooled.end(), response.maxima().begin(), response.maxima().end());
    request.set_batch(request.batch() + 1);
  }
  if (pooled.size() != own.size()) return Internal("the daemon's maxima do not fit the shards");
  return pooled;
}

}  // namespace rdmad::push
