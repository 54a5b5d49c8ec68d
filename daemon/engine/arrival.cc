#include "daemon/engine/arrival.h"

#include <vector>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "kernels/hashed_write.h"
#include "transports/finding.h"

namespace rdmad::engine {
namespace {

absl::Status Damaged() {
  return Diagnose(Problem::kCorruptData,
                  DataLoss("a piece failed its checksum, and was not installed"));
}

absl::Status Check(const Arrival& arrival, const absl::StatusOr<uint64_t>& checksum) {
  RDMAD_RETURN_IF_ERROR(checksum.status());
  return *checksum == arrival.offer.checksum ? absl::OkStatus() : Damaged();
}

// Applies the delta to its base, and returns the result's checksum from the same pass. The delta is
// copied out first, since it lies within the target. It is not trusted.
absl::StatusOr<uint64_t> Rebuild(const Arrival& arrival) {
  const std::vector<std::byte> delta(arrival.via.bytes().begin(), arrival.via.bytes().end());
  RDMAD_ASSIGN_OR_RETURN(const Slice base, arrival.base.ReadAtHome());
  const auto checksum = RebuildAndChecksum(base.bytes(), delta, arrival.target.bytes());
  if (!checksum) return Damaged();
  return *checksum;
}

absl::Status AddToBatch(const Arrival& arrival, gpu::SliceBatch& batch) {
  const Slice& target = arrival.target;
  if (arrival.base.buffer != nullptr) {
    RDMAD_ASSIGN_OR_RETURN(Slice base, arrival.base.ReadFrom(*target.segment->gpu()));
    batch.copies.push_back({std::move(base), target});
    if (arrival.via.size_bytes > 0)
      batch.patches.push_back({.piece = target, .delta = arrival.via});
  } else if (arrival.via.segment != target.segment) {
    batch.copies.push_back({arrival.via, target});
  } else {
    batch.follows_nic = true;
  }
  batch.hashed.push_back(target);
  return absl::OkStatus();
}

}  // namespace

void CompleteOnHost(Arrival& arrival) {
  arrival.result = Check(
      arrival, arrival.base.buffer != nullptr ? Rebuild(arrival) : gpu::ChecksumOf(arrival.via));
  arrival.base = {};
}

void CompleteOnGpu(gpu::Gpus& gpus, std::span<Arrival> arrivals) {
  gpu::SliceBatch batch;
  for (Arrival& arrival : arrivals) arrival.result = AddToBatch(arrival, batch);
  const auto results = gpu::Run(gpus, *arrivals.front().target.segment->gpu(), batch);
  for (size_t next = 0; Arrival & arrival : arrivals) {
    arrival.base = {};
    if (!arrival.result.ok()) continue;
    arrival.result = results.ok() ? Check(arrival, results->checksums[next++]) : results.status();
    if (absl::IsDataLoss(arrival.result) && arrival.at_home == Arrival::AtHome::kChecked) {
      arrival.result =
          Diagnose(Problem::kGpuFailed, Internal("a piece changed on its way to the GPU"));
    }
  }
}

}  // namespace rdmad::engine
