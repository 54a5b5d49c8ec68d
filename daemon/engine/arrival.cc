#include "daemon/engine/arrival.h"

#include <vector>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "kernels/delta.h"
#include "kernels/hashed_write.h"
#include "transports/finding.h"

namespace rdmad::engine {
namespace {

absl::Status Damaged() {
  return Diagnose(Problem::kCorruptData,
                  DataLoss("a piece failed its checksum, and was not installed"));
}

// The delta is not trusted, and may lie within the target.
absl::Status Rebuild(gpu::Gpus& gpus, Arrival& arrival) {
  const Slice& target = arrival.target;
  const bool to_gpu = target.segment->gpu() != nullptr;
  std::vector<std::byte> delta;
  if (arrival.via.size_bytes > 0) {
    RDMAD_RETURN_IF_ERROR(gpu::SettleReads(*arrival.via.segment));
    RDMAD_ASSIGN_OR_RETURN(delta, gpu::CopyToHost(arrival.via));
  } else if (to_gpu) {
    return gpu::CopySlice(gpus, arrival.base, target);
  }
  if (!to_gpu) {
    std::vector<std::byte> buffer;
    RDMAD_ASSIGN_OR_RETURN(const auto base, gpu::ReadOnHost(arrival.base, buffer));
    arrival.checksum = RebuildAndChecksum(base, delta, target.bytes());
    return arrival.checksum ? absl::OkStatus() : Damaged();
  }
  // A link that is slow enough for deltas is far slower than the way to a GPU and back.
  RDMAD_ASSIGN_OR_RETURN(std::vector<std::byte> piece, gpu::CopyToHost(arrival.base));
  return ApplyDelta(delta, piece) ? gpu::CopyToGpu(piece, target) : Damaged();
}

absl::Status TakeChecksums(const std::vector<Arrival*>& arrivals) {
  if (arrivals.empty()) return absl::OkStatus();
  std::vector<Slice> targets;
  targets.reserve(arrivals.size());
  for (const Arrival* arrival : arrivals) targets.push_back(arrival->target);
  RDMAD_RETURN_IF_ERROR(gpu::SettleReads(*targets.front().segment));
  RDMAD_ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, gpu::ChecksumsOf(targets));
  for (size_t i = 0; i < arrivals.size(); ++i) arrivals[i]->checksum = checksums[i];
  return absl::OkStatus();
}

}  // namespace

void Place(gpu::Gpus& gpus, Arrival& arrival) {
  arrival.result = arrival.base.segment != nullptr
                       ? Rebuild(gpus, arrival)
                       : gpu::CopySlice(gpus, arrival.via, arrival.target);
  arrival.base = {};
  arrival.via = arrival.target;
}

void Check(std::span<Arrival> arrivals) {
  std::vector<Arrival*> unhashed;
  for (Arrival& arrival : arrivals) {
    if (arrival.result.ok() && !arrival.checksum) unhashed.push_back(&arrival);
  }
  const absl::Status hashed = TakeChecksums(unhashed);
  for (Arrival* arrival : unhashed) arrival->result = hashed;
  for (Arrival& arrival : arrivals) {
    const bool matches = arrival.checksum == arrival.offer.checksum;
    if (arrival.result.ok() && !matches) arrival.result = Damaged();
  }
}

}  // namespace rdmad::engine
