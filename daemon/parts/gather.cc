#include "daemon/parts/gather.h"

#include <algorithm>

#include "common/status.h"
#include "daemon/plan/packing.h"

namespace rdmad::parts {
namespace {

// The range that `op` reads, as offsets from `start`, which is the part's first byte.
Range SourceOf(const CopyOp& op, const std::byte* start) {
  uint64_t size_bytes = op.run_bytes;
  for (const CopyOp::Axis& axis : op.axes)
    size_bytes += (axis.count - 1) * axis.source_stride_bytes;
  return {static_cast<uint64_t>(op.source - start), size_bytes};
}

absl::Status PackAtHome(const Part& part, const plan::Cuts& cuts, std::byte* target) {
  memory::Buffer& buffer = *part.buffer;
  std::vector<Range> ranges;
  if (!buffer.IsAllAtHome()) RDMAD_RETURN_IF_ERROR(ListRanges(part, cuts, ranges));
  for (const auto [offset_bytes, size_bytes] : ranges) {
    RDMAD_RETURN_IF_ERROR(buffer.ReadAtHome(offset_bytes, size_bytes).status());
  }
  return plan::PackPiece(*part.index, part.arrangement.get(), cuts, buffer.home()->data(), target);
}

// The piece's offset in the part, or nothing if the part does not hold it as one range.
absl::StatusOr<std::optional<uint64_t>> FindInPlace(const Part& part, const plan::Piece& piece) {
  if (part.arrangement == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation at, LocatePiece(*part.index, piece.cuts));
    return at.offset_bytes;
  }
  const std::optional<size_t> block = part.arrangement->Find(piece.id);
  return block ? std::optional(BlockOf(part, *block).offset_bytes) : std::nullopt;
}

}  // namespace

absl::Status ListRanges(const Part& part, const plan::Cuts& cuts, std::vector<Range>& ranges) {
  // Only the sources matter, so the part stands in for the target.
  std::byte* const start = part.buffer->home()->data();
  RDMAD_ASSIGN_OR_RETURN(const auto ops,
                         plan::PlanPack(*part.index, part.arrangement.get(), cuts, start, start));
  for (const CopyOp& op : ops) ranges.push_back(SourceOf(op, start));
  return absl::OkStatus();
}

absl::Status GatherAtHome(const Part& part, const plan::Cuts& cuts, const Slice& target) {
  return PackAtHome(part, cuts, target.data());
}

absl::StatusOr<std::span<const std::byte>> ReadPiece(const Part& part, const plan::Cuts& cuts,
                                                     std::vector<std::byte>& buffer) {
  RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location, LocatePiece(*part.index, cuts));
  if (part.arrangement == nullptr && location.offset_bytes) {
    RDMAD_ASSIGN_OR_RETURN(const Slice in_place,
                           part.buffer->ReadAtHome(*location.offset_bytes, location.size_bytes));
    return in_place.bytes();
  }
  buffer.resize(location.size_bytes);
  RDMAD_RETURN_IF_ERROR(PackAtHome(part, cuts, buffer.data()));
  return buffer;
}

absl::StatusOr<bool> GatherOnGpu(gpu::Gpus& gpus, const Part& part, const memory::Extents& extents,
                                 const plan::Piece& piece, const Slice& target,
                                 gpu::SliceBatch& batch) {
  if (extents.on_gpu == nullptr) return false;
  const auto reach_target = [&] { return gpu::AddressFor(gpus, *extents.on_gpu->gpu(), target); };
  RDMAD_ASSIGN_OR_RETURN(const std::optional<uint64_t> in_place, FindInPlace(part, piece));
  if (in_place) {
    if (!extents.IsOnGpu(*in_place, target.size_bytes) || reach_target() == nullptr) return false;
    batch.copies.push_back({extents.Find(*in_place, target.size_bytes), target});
    return true;
  }

  std::byte* const reached = reach_target();
  if (reached == nullptr) return false;
  std::byte* const start = extents.on_gpu->data();
  RDMAD_ASSIGN_OR_RETURN(
      auto ops, plan::PlanPack(*part.index, part.arrangement.get(), piece.cuts, start, reached));
  uint64_t element_bytes = 0;
  for (const CopyOp& op : ops) {
    const auto [offset_bytes, size_bytes] = SourceOf(op, start);
    if (!extents.IsOnGpu(offset_bytes, size_bytes)) return false;
    element_bytes += op.TotalBytes();
  }
  // The ops write no padding, and real shapes seldom leave any.
  if (element_bytes < target.size_bytes) batch.zeroed.push_back(target);
  std::ranges::move(ops, std::back_inserter(batch.gathers));
  return true;
}

}  // namespace rdmad::parts
