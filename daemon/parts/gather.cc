#include "daemon/parts/gather.h"

#include <algorithm>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/plan/packing.h"

namespace rdmad::parts {
namespace {

absl::StatusOr<std::vector<CopyOp>> PlanPack(const Part& part, const plan::Cuts& cuts,
                                             std::byte* piece) {
  return plan::PlanPack(*part.index, part.arrangement.get(), cuts, part.segment->data(), piece);
}

absl::Status PackToHost(const Part& part, const plan::Cuts& cuts, std::span<std::byte> on_host) {
  Gpu* gpu = part.segment->gpu().get();
  if (gpu == nullptr) {
    return plan::PackPiece(*part.index, part.arrangement.get(), cuts, part.segment->data(),
                           on_host.data());
  }
  std::ranges::fill(on_host, std::byte{0});
  RDMAD_ASSIGN_OR_RETURN(const auto ops, PlanPack(part, cuts, on_host.data()));
  ThreadPool this_thread("", 0);
  return gpu::BlameGpu(*gpu, gpu->Download(ops, this_thread));
}

// For copies from tiles, which write only the elements. Real shapes seldom leave any.
absl::Status ZeroPadding(const Part& part, const plan::Cuts& cuts, const Slice& target) {
  uint64_t element_bytes = 0;
  for (const plan::Cut& cut : cuts) {
    element_bytes += ByteCount(part.index->layout->shards[cut.shard].tensor.dtype, cut.box);
  }
  if (element_bytes == target.size_bytes) return absl::OkStatus();
  if (target.segment->gpu() != nullptr) {
    return gpu::CopyToGpu(std::vector<std::byte>(target.size_bytes), target);
  }
  std::ranges::fill(target.bytes(), std::byte{0});
  return absl::OkStatus();
}

// Nothing if the part does not hold the piece as one range.
std::optional<Slice> FindInPlace(const Part& part, const plan::PieceLocation& location) {
  if (part.arrangement != nullptr || !location.offset_bytes) return std::nullopt;
  return Slice{part.segment, *location.offset_bytes, location.size_bytes};
}

}  // namespace

absl::Status ListRanges(const Part& part, const plan::Cuts& cuts, std::vector<Slice>& ranges) {
  // Only the sources matter, so the part stands in for the target.
  RDMAD_ASSIGN_OR_RETURN(const auto ops, PlanPack(part, cuts, part.segment->data()));
  for (const CopyOp& op : ops) {
    uint64_t size = op.run_bytes;
    for (const CopyOp::Axis& axis : op.axes) size += (axis.count - 1) * axis.source_stride_bytes;
    ranges.push_back({nullptr, static_cast<uint64_t>(op.source - part.segment->data()), size});
  }
  return absl::OkStatus();
}

absl::Status GatherPiece(gpu::Gpus& gpus, const Part& part, const plan::Piece& piece,
                         const Slice& target) {
  const plan::Cuts& cuts = piece.cuts;
  if (Gpu* gpu = part.segment->gpu().get()) {
    RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location, LocatePiece(*part.index, cuts));
    if (const std::optional<Slice> in_place = FindInPlace(part, location)) {
      return gpu::CopySlice(gpus, *in_place, target);
    }
    if (const auto block = part.arrangement ? part.arrangement->Find(piece.id) : std::nullopt) {
      return gpu::CopySlice(gpus, BlockOf(part, *block), target);
    }
    if (std::byte* reachable = gpu::AddressFor(gpus, *gpu, target)) {
      RDMAD_ASSIGN_OR_RETURN(const auto ops, PlanPack(part, cuts, reachable));
      if (part.arrangement == nullptr) return gpu::BlameGpu(*gpu, gpu->Pack(ops));
      RDMAD_RETURN_IF_ERROR(ZeroPadding(part, cuts, target));
      return gpu::BlameGpu(*gpu, gpu->Copy(ops));
    }
  }
  if (target.segment->gpu() == nullptr) return PackToHost(part, cuts, target.bytes());
  std::vector<std::byte> buffer(target.size_bytes);
  RDMAD_RETURN_IF_ERROR(PackToHost(part, cuts, buffer));
  return gpu::CopyToGpu(buffer, target);
}

absl::StatusOr<std::span<const std::byte>> GatherOnHost(const Part& part, const plan::Cuts& cuts,
                                                        std::vector<std::byte>& buffer) {
  RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location, LocatePiece(*part.index, cuts));
  if (const std::optional<Slice> in_place = FindInPlace(part, location)) {
    return gpu::ReadOnHost(*in_place, buffer);
  }
  buffer.resize(location.size_bytes);
  RDMAD_RETURN_IF_ERROR(PackToHost(part, cuts, buffer));
  return buffer;
}

}  // namespace rdmad::parts
