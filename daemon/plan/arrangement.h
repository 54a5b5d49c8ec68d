#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/plan/coverage.h"
#include "daemon/plan/document.h"
#include "daemon/plan/part_layout.h"
#include "daemon/plan/piece.h"
#include "daemon/plan/workspace.h"

namespace rdmad::plan {

// Pieces of one part, each validated by LocatePiece.
using PieceList = std::shared_ptr<const std::vector<Piece>>;

// A memory layout for a part, chosen so that taking the snapshot also packs the pieces. The pieces
// that readers ask for come first, end to end, followed by the bytes that no reader wants. Each
// piece is a block with its own checksum, so serving it needs no copying or hashing. Thread-safe.
class Arrangement {
 public:
  struct Block {
    const Piece* piece = nullptr;
    uint64_t offset_bytes = 0;
  };

  // Where one box of a shard is stored. A shard's tiles cover each of its elements exactly once.
  struct Tile {
    const Box* box = nullptr;
    const Box* stored = nullptr;  // The dense box at `offset_bytes`, which contains `box`.
    uint64_t offset_bytes = 0;
  };

  // The planning memory that a reader on the same node needs for each cut, to copy from tiles.
  static constexpr uint64_t kPlanningBytesPerCut = 160;

  // Takes lists from `wanted`, in order, skipping any that would make the part more than 1/16
  // larger than its shards. Returns null if no list fits, or if there would be too many cuts for a
  // local reader to plan, given that the node's other ranks have as many.
  static std::shared_ptr<const Arrangement> Make(PartIndexRef part,
                                                 const std::vector<PieceList>& wanted,
                                                 const Workspace& workspace = {});

  const std::vector<Block>& blocks() const { return blocks_; }
  uint64_t size_bytes() const { return size_bytes_; }
  size_t cuts() const { return cuts_; }
  const DocumentRef& document() const { return document_; }  // A v1::Arrangement.

  // The index of that piece's block.
  std::optional<size_t> Find(Fingerprint piece) const;

  // For readers that want other pieces. The first call lists the tiles of every shard.
  std::span<const Tile> TilesOf(uint32_t shard) const;

 private:
  explicit Arrangement(PartIndexRef part) : part_(std::move(part)) {}
  void Append(PieceList pieces);
  void ListTiles() const;

  const PartIndexRef part_;
  std::vector<PieceList> lists_;
  std::vector<Block> blocks_;
  absl::flat_hash_map<Fingerprint, size_t> blocks_by_piece_;
  uint64_t size_bytes_ = 0;
  size_t cuts_ = 0;
  DocumentRef document_;

  mutable std::once_flag tiles_listed_;
  mutable std::optional<Coverage> coverage_;  // It owns the tiles' boxes.
  mutable std::vector<std::vector<Tile>> tiles_;
};

using ArrangementRef = std::shared_ptr<const Arrangement>;

}  // namespace rdmad::plan
