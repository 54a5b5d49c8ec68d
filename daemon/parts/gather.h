#pragma once

// Packing a piece, wherever the segments are. It blocks, and marks errors as gpu/movement.h does.

#include <span>
#include <vector>

#include "daemon/gpu/gpus.h"
#include "daemon/plan/piece.h"

namespace rdmad::parts {

// Gathers located cuts of the part that lies in `segment`. Up to 15 bytes after `target` may be
// zeroed.
absl::Status GatherPiece(gpu::Gpus& gpus, const plan::PartIndex& part, const SegmentRef& segment,
                         const plan::Cuts& cuts, const Slice& target);
// The same piece where the CPU can read it: in place, or else gathered into `buffer`.
absl::StatusOr<std::span<const std::byte>> GatherOnHost(const plan::PartIndex& part,
                                                        const SegmentRef& segment,
                                                        const plan::Cuts& cuts,
                                                        std::vector<std::byte>& buffer);

}  // namespace rdmad::parts
