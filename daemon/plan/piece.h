#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/plan/cuts.h"
#include "daemon/plan/part_layout.h"
#include "kernels/copy.h"

namespace rdmad::plan {

// Every slot has this size, and a failed checksum costs at most this much to fetch again.
inline constexpr uint64_t kMaxPieceBytes = 2 * kMiB;
inline constexpr size_t kMaxCutsInPiece = 2048;

// A contiguous cut at least this large gets pieces of its own, which the holder need not pack.
inline constexpr uint64_t kInPlaceBytes = 256 * kKiB;

// The unit of transfer, checksum and retry: cuts of one part, each dense and row-major, laid end
// to end as shards are in a segment.
struct Piece {
  Fingerprint id = 0;  // Equal for equal cuts of one rank, so that readers can share a piece.
  int rank = 0;
  Cuts cuts;
  uint64_t size_bytes = 0;

  // The piece's offset within the wanted shard, if it is one contiguous range of that shard.
  std::optional<uint64_t> wanted_offset_bytes;
};

// Computes `piece.id`. The result does not depend on how the cuts are grouped into series.
Fingerprint IdOf(const Piece& piece);

void WritePiece(const Piece& piece, wire::Piece& message);

// How many more cuts of `cut_bytes` fit in the piece.
uint32_t RoomIn(const Piece& piece, uint64_t cut_bytes);

// Splits a non-empty box into boxes of at most `max_bytes`, in row-major order. They are
// contiguous wherever the box was.
std::vector<Box> SplitBox(DType dtype, const Box& box, uint64_t max_bytes);

// Where a holder finds a piece.
struct PieceLocation {
  uint64_t size_bytes = 0;
  // Set if the segment already holds the piece as it is, so that it can be read in place.
  std::optional<uint64_t> offset_bytes;
};

// Validates cuts that came from a peer, and locates their piece in the part.
absl::StatusOr<PieceLocation> LocatePiece(const PartIndex& part, const Cuts& cuts);

}  // namespace rdmad::plan
