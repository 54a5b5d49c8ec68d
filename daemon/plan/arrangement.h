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

// Pieces of one part that LocatePiece has passed.
using PieceList = std::shared_ptr<const std::vector<Piece>>;

// A way to lay a part out so that the snapshot is also the packing: the pieces that its readers ask
// for, end to end, and then whatever none of them wants. Each is a block, with a checksum of its
// own, so it is served with no work at all. Thread-safe.
class Arrangement {
 public:
  struct Block {
    const Piece* piece = nullptr;
    uint64_t offset_bytes = 0;
  };

  // Where a box of a shard is to be found. A shard's tiles hold each of its elements once.
  struct Tile {
    const Box* box = nullptr;
    const Box* stored = nullptr;  // The dense box at `offset_bytes`, which contains `box`.
    uint64_t offset_bytes = 0;
  };

  // What a reader on the same node needs of the workspace, to plan its copies from tiles.
  static constexpr uint64_t kPlanningBytesPerCut = 160;

  // Takes those of `wanted`, in order, that leave the part at most a sixteenth larger than its
  // shards. Returns null if that is none of them, or if there would be more cuts than readers on
  // this node could plan for, beside those of its other ranks.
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
