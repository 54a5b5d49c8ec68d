#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/gpu/gpus.h"
#include "daemon/parts/part.h"
#include "daemon/plan/piece.h"

// Packing a piece, however its part is laid out and wherever the segments are. It blocks, and marks
// errors as gpu/movement.h does. The cuts are ones that LocatePiece has passed.

namespace rdmad::parts {

// Adds ranges of the part that hold all of the cuts' bytes, for CheckBlocks.
absl::Status ListRanges(const Part& part, const plan::Cuts& cuts, std::vector<Slice>& ranges);

// The piece's ID, unless it is zero, must be that of its cuts. Up to 15 bytes after `target` may be
// zeroed.
absl::Status GatherPiece(gpu::Gpus& gpus, const Part& part, const plan::Piece& piece,
                         const Slice& target);

// The piece where the CPU can read it: in place, or else gathered into `buffer`. Any cuts are safe.
absl::StatusOr<std::span<const std::byte>> GatherOnHost(const Part& part, const plan::Cuts& cuts,
                                                        std::vector<std::byte>& buffer);

}  // namespace rdmad::parts
