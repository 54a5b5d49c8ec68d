#include "daemon/parts/gather.h"

#include <algorithm>

#include "common/status.h"
#include "daemon/gpu/movement.h"

namespace rdmad::parts {
namespace {

absl::Status PackFromGpu(const plan::PartIndex& part, const Segment& segment,
                         const plan::Cuts& cuts, std::span<std::byte> on_host) {
  std::ranges::fill(on_host, std::byte{0});
  RDMAD_ASSIGN_OR_RETURN(const auto ops,
                         plan::PlanPack(part, cuts, segment.data(), on_host.data()));
  ThreadPool this_thread("", 0);
  return gpu::BlameGpu(*segment.gpu(), segment.gpu()->Download(ops, this_thread));
}

absl::Status PackOnGpu(gpu::Gpus& gpus, const plan::PartIndex& part, const Segment& segment,
                       const plan::Cuts& cuts, const Slice& target) {
  Gpu& gpu = *segment.gpu();
  if (std::byte* reachable = gpu::AddressFor(gpus, gpu, target)) {
    RDMAD_ASSIGN_OR_RETURN(const auto ops, plan::PlanPack(part, cuts, segment.data(), reachable));
    return gpu::BlameGpu(gpu, gpu.Pack(ops));
  }
  if (target.segment->gpu() == nullptr) return PackFromGpu(part, segment, cuts, target.bytes());
  std::vector<std::byte> buffer(target.size_bytes);
  RDMAD_RETURN_IF_ERROR(PackFromGpu(part, segment, cuts, buffer));
  return gpu::CopyToGpu(buffer, target);
}

}  // namespace

absl::Status GatherPiece(gpu::Gpus& gpus, const plan::PartIndex& part, const SegmentRef& segment,
                         const plan::Cuts& cuts, const Slice& target) {
  if (segment->gpu() == nullptr) return plan::PackPiece(part, cuts, segment->data(), target.data());
  RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location, plan::LocatePiece(part, cuts));
  if (!location.offset_bytes) return PackOnGpu(gpus, part, *segment, cuts, target);
  return gpu::CopySlice(gpus, {segment, *location.offset_bytes, location.size_bytes}, target);
}

absl::StatusOr<std::span<const std::byte>> GatherOnHost(const plan::PartIndex& part,
                                                        const SegmentRef& segment,
                                                        const plan::Cuts& cuts,
                                                        std::vector<std::byte>& buffer) {
  RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location, plan::LocatePiece(part, cuts));
  if (location.offset_bytes) {
    return gpu::ReadOnHost({segment, *location.offset_bytes, location.size_bytes}, buffer);
  }
  buffer.resize(location.size_bytes);
  RDMAD_RETURN_IF_ERROR(segment->gpu() == nullptr
                            ? plan::PackPiece(part, cuts, segment->data(), buffer.data())
                            : PackFromGpu(part, *segment, cuts, buffer));
  return buffer;
}

}  // namespace rdmad::parts
