#include "daemon/serve/part_digests.h"

#include <algorithm>
#include <set>

#include "daemon/engine/tuning.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "daemon/parts/shard_bytes.h"
#include "kernels/checksum.h"
#include "kernels/digest.h"

namespace rdmad::serve {
namespace {

using Sums = absl::StatusOr<std::vector<uint64_t>>;

absl::StatusOr<uint64_t> ChecksumArranged(const parts::Part& part, uint32_t shard,
                                          uint64_t size_bytes) {
  parts::ShardBytes bytes(part);
  std::vector<uint64_t> hashes;
  for (uint64_t at = 0; at < size_bytes; at += kChecksumBlockBytes) {
    RDMAD_ASSIGN_OR_RETURN(const auto block,
                           bytes.Read(shard, at, std::min(kChecksumBlockBytes, size_bytes - at)));
    hashes.push_back(HashBlock(block));
  }
  return CombineBlockHashes(hashes, size_bytes);
}

Sums ChecksumShards(const parts::Part& part, const wire::Digest::Part& request, ThreadPool& pool) {
  const std::vector<plan::PartLayout::Shard>& shards = part.index->layout->shards;
  if (std::cmp_greater(request.shards_size(), shards.size()) ||
      std::ranges::any_of(request.shards(), [&](uint32_t i) { return i >= shards.size(); })) {
    return FailedPrecondition("the part has no such shard");
  }
  std::vector<uint64_t> checksums;
  if (!part.shard_checksums.empty()) {
    for (const uint32_t shard : request.shards()) checksums.push_back(part.shard_checksums[shard]);
    return checksums;
  }
  // Each shard's range in the home. Only its size applies to an arranged part.
  std::vector<Slice> whole;
  for (uint64_t bytes = 0; const uint32_t shard : request.shards()) {
    whole.push_back(
        {part.buffer->home(), part.index->offsets_bytes[shard],
         ByteCount(shards[shard].tensor.dtype, shards[shard].BoxFor(part.index->rank))});
    bytes += whole.back().size_bytes;
    if (bytes > part.index->size_bytes) return FailedPrecondition("a shard is repeated");
  }
  if (part.arrangement == nullptr) {
    for (const Slice& shard : whole) {
      RDMAD_RETURN_IF_ERROR(part.buffer->ReadAtHome(shard.offset_bytes, shard.size_bytes).status());
    }
    return gpu::ChecksumsOf(whole, pool);
  }

  std::vector<absl::StatusOr<uint64_t>> results(whole.size());
  pool.ParallelFor(whole.size(), [&](size_t i) {
    results[i] = ChecksumArranged(part, request.shards(static_cast<int>(i)), whole[i].size_bytes);
  });
  for (const absl::StatusOr<uint64_t>& result : results) {
    RDMAD_ASSIGN_OR_RETURN(checksums.emplace_back(), result);
  }
  return checksums;
}

Sums DigestCuts(const parts::Part& part, const wire::Digest::Part& request) {
  if (request.pieces_size() > engine::kMaxPiecesInDigest) return InvalidArgument("too many pieces");
  std::vector<std::byte> scratch;
  std::vector<uint64_t> digests;
  for (const wire::Piece& piece : request.pieces()) {
    const plan::Cuts cuts = plan::Cuts::Read(piece);
    RDMAD_ASSIGN_OR_RETURN(const auto packed, ReadPiece(part, cuts, scratch));
    for (uint64_t offset = 0; const auto& [shard, box] : cuts) {
      const plan::TensorSpec& tensor = part.index->layout->shards[shard].tensor;
      digests.push_back(DigestOf(tensor.dtype, tensor.shape, box, packed.data() + offset));
      offset += RoundUp(ByteCount(tensor.dtype, box), kShardAlignmentBytes);
    }
  }
  return digests;
}

}  // namespace

absl::StatusOr<wire::Response> DigestParts(ThreadPool& pool,
                                           const std::vector<parts::PartRef>& parts,
                                           const wire::Digest& request) {
  if (std::set(parts.begin(), parts.end()).size() != parts.size()) {
    return InvalidArgument("a part is repeated");
  }
  wire::Response response;
  for (size_t i = 0; const wire::Digest::Part& asked : request.parts()) {
    if (!asked.pieces().empty() && parts.size() > 1) return InvalidArgument("too many parts");
    const parts::Part& part = *parts[i++];
    RDMAD_ASSIGN_OR_RETURN(const std::vector<uint64_t> sums, asked.pieces().empty()
                                                                 ? ChecksumShards(part, asked, pool)
                                                                 : DigestCuts(part, asked));
    response.mutable_digests()->mutable_checksums()->Add(sums.begin(), sums.end());
  }
  return response;
}

}  // namespace rdmad::serve
