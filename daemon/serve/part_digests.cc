#include "daemon/serve/part_digests.h"

#include <algorithm>

#include "daemon/engine/batches.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "kernels/digest.h"

namespace rdmad::serve {
namespace {

using Sums = absl::StatusOr<std::vector<uint64_t>>;

Sums ChecksumShards(const parts::Part& part, const wire::Digest& request, ThreadPool& pool) {
  const std::vector<plan::PartLayout::Shard>& shards = part.index->layout->shards;
  if (std::cmp_greater(request.shards_size(), shards.size()) ||
      std::ranges::any_of(request.shards(), [&](uint32_t i) { return i >= shards.size(); })) {
    return FailedPrecondition("the part has no such shard");
  }
  std::vector<uint64_t> checksums;
  std::vector<Slice> unhashed;
  uint64_t unhashed_bytes = 0;
  for (const uint32_t shard : request.shards()) {
    if (part.checksums.empty()) {
      unhashed.push_back(
          {part.segment, part.index->offsets_bytes[shard],
           ByteCount(shards[shard].tensor.dtype, shards[shard].BoxFor(part.index->rank))});
      unhashed_bytes += unhashed.back().size_bytes;
      if (unhashed_bytes > part.index->size_bytes) return FailedPrecondition("a shard is repeated");
    } else {
      checksums.push_back(part.checksums[shard]);
    }
  }
  return unhashed.empty() ? checksums : gpu::ChecksumsOf(unhashed, pool);
}

Sums DigestCuts(gpu::Gpus& gpus, const parts::Part& part, const wire::Digest& request) {
  if (request.pieces_size() > engine::kMaxPiecesInDigest) return InvalidArgument("too many pieces");
  RDMAD_ASSIGN_OR_RETURN(const SegmentRef scratch,
                         Segment::Create(Segment::kUnlisted, plan::kMaxPieceBytes));
  std::vector<uint64_t> digests;
  for (const wire::Supply::Piece& piece : request.pieces()) {
    const plan::Cuts cuts = plan::Cuts::Read(piece);
    RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location,
                           plan::LocatePiece(*part.index, cuts));
    const Slice packed = {scratch, 0, location.size_bytes};
    RDMAD_RETURN_IF_ERROR(parts::GatherPiece(gpus, *part.index, part.segment, cuts, packed));
    for (uint64_t offset = 0; const auto& [shard, box] : cuts) {
      const plan::TensorSpec& tensor = part.index->layout->shards[shard].tensor;
      digests.push_back(DigestOf(tensor.dtype, tensor.shape, box, packed.data() + offset));
      offset += RoundUp(ByteCount(tensor.dtype, box), kShardAlignmentBytes);
    }
  }
  return digests;
}

}  // namespace

absl::StatusOr<wire::Response> DigestPart(gpu::Gpus& gpus, ThreadPool& pool,
                                          const parts::Part& part, const wire::Digest& request) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<uint64_t> sums, request.pieces().empty()
                                                               ? ChecksumShards(part, request, pool)
                                                               : DigestCuts(gpus, part, request));
  wire::Response response;
  response.mutable_digests()->mutable_checksums()->Add(sums.begin(), sums.end());
  return response;
}

}  // namespace rdmad::serve
