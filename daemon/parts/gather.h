#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/part.h"
#include "daemon/plan/piece.h"

// Packing a piece, however its part is laid out. It blocks, and marks errors as gpu/movement.h
// does. The cuts are ones that LocatePiece has passed.
namespace rdmad::parts {

// Adds ranges of the part that hold all of the cuts' bytes.
absl::Status ListRanges(const Part& part, const plan::Cuts& cuts, std::vector<Range>& ranges);

// By the CPU, from the part's home to host memory.
absl::Status GatherAtHome(const Part& part, const plan::Cuts& cuts, const Slice& target);

// The piece where the CPU can read it: in place, or else gathered into `buffer`. Any cuts are safe.
absl::StatusOr<std::span<const std::byte>> ReadPiece(const Part& part, const plan::Cuts& cuts,
                                                     std::vector<std::byte>& buffer);

// Adds the work to a batch for the GPU that has the part's extent. Returns false, and adds nothing,
// unless all of the piece is there and that GPU reaches `target`.
absl::StatusOr<bool> GatherOnGpu(gpu::Gpus& gpus, const Part& part, const memory::Extents& extents,
                                 const plan::Piece& piece, const Slice& target,
                                 gpu::SliceBatch& batch);

}  // namespace rdmad::parts
