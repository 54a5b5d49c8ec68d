#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/part.h"
#include "daemon/plan/piece.h"

// Packs pieces from a part, arranged or not. These functions block, and mark errors as
// gpu/movement.h does. Except for ReadPiece, they need cuts that LocatePiece has validated.
namespace rdmad::parts {

// Appends ranges of the part that together hold all of the cuts' bytes.
absl::Status ListRanges(const Part& part, const plan::Cuts& cuts, std::vector<Range>& ranges);

// Packs with the CPU, from the part's home into host memory.
absl::Status GatherAtHome(const Part& part, const plan::Cuts& cuts, const Slice& target);

// Returns the piece's bytes for the CPU to read: in place, or else packed into `buffer`. Validates
// the cuts.
absl::StatusOr<std::span<const std::byte>> ReadPiece(const Part& part, const plan::Cuts& cuts,
                                                     std::vector<std::byte>& buffer);

// Adds the packing to a batch for the GPU that has the part's extent. Returns false, and adds
// nothing, unless the whole piece is in the extent and that GPU can reach `target`.
absl::StatusOr<bool> GatherOnGpu(gpu::Gpus& gpus, const Part& part, const memory::Extents& extents,
                                 const plan::Piece& piece, const Slice& target,
                                 gpu::SliceBatch& batch);

}  // namespace rdmad::parts
