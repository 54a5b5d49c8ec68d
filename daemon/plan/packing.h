#pragma once

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/plan/arrangement.h"
#include "kernels/copy.h"

// Gathering cuts that LocatePiece has passed, from a part's `segment` into `piece`. The arrangement
// is null if the part has its shards whole and in order.

namespace rdmad::plan {

// The copies, which write no padding. With no arrangement there is one for each cut.
absl::StatusOr<std::vector<CopyOp>> PlanPack(const PartIndex& part, const Arrangement* arrangement,
                                             const Cuts& cuts, std::byte* segment,
                                             std::byte* piece);

// Runs them, in host memory, and pads between the cuts.
absl::Status PackPiece(const PartIndex& part, const Arrangement* arrangement, const Cuts& cuts,
                       std::byte* segment, std::byte* piece);

}  // namespace rdmad::plan
