#include "daemon/engine/rebuild.h"

#include <vector>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "kernels/delta.h"

namespace rdmad::engine {
namespace {

absl::Status Patch(std::span<const std::byte> delta, std::span<std::byte> bytes) {
  if (ApplyDelta(delta, bytes)) return absl::OkStatus();
  return Diagnose(Problem::kCorruptData, DataLoss("a delta does not fit its piece"));
}

}  // namespace

absl::Status Rebuild(gpu::Gpus& gpus, const Slice& base, const Slice& delta, const Slice& target) {
  if (delta.size_bytes == 0) return gpu::CopySlice(gpus, base, target);
  RDMAD_RETURN_IF_ERROR(gpu::SettleReads(*delta.segment));
  RDMAD_ASSIGN_OR_RETURN(const std::vector<std::byte> changes, gpu::CopyToHost(delta));
  if (target.segment->gpu() == nullptr) {
    RDMAD_RETURN_IF_ERROR(gpu::CopySlice(gpus, base, target));
    return Patch(changes, target.bytes());
  }
  // A link that is slow enough for deltas is far slower than the way to a GPU and back.
  RDMAD_ASSIGN_OR_RETURN(std::vector<std::byte> piece, gpu::CopyToHost(base));
  RDMAD_RETURN_IF_ERROR(Patch(changes, piece));
  return gpu::CopyToGpu(piece, target);
}

}  // namespace rdmad::engine
