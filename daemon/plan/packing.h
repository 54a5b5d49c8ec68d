#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/plan/arrangement.h"
#include "kernels/copy.h"

// Packing gathers cuts from a part's `segment` into `piece`. The cuts must have been validated by
// LocatePiece. `arrangement` is null if the part has its shards whole and in order.

namespace rdmad::plan {

// Returns the copies that pack the piece, without its padding. With no arrangement there is one
// copy for each cut.
absl::StatusOr<std::vector<CopyOp>> PlanPack(const PartIndex& part, const Arrangement* arrangement,
                                             const Cuts& cuts, std::byte* segment,
                                             std::byte* piece);

// Packs the piece in host memory, and zeroes the padding between the cuts.
absl::Status PackPiece(const PartIndex& part, const Arrangement* arrangement, const Cuts& cuts,
                       std::byte* segment, std::byte* piece);

}  // namespace rdmad::plan
