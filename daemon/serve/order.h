#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/piece_table.h"
#include "daemon/parts/part.h"
#include "daemon/serve/exposure.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::serve {

// Where this node serves pieces from: a part that was pushed here, or a copy that it has fetched.
struct Origin {
  parts::PartRef part;
  engine::PieceTableRef copy;

  // The same rank's part of the version that the reader has. Weak, so that deltas never delay its
  // eviction.
  std::weak_ptr<const parts::Part> base_part;

  // Null for a copy that has no memory yet, or is withdrawn.
  memory::BufferRef buffer() const { return part != nullptr ? part->buffer : copy->buffer(); }
};

// One piece that a reader has asked for, and what is known of it so far.
struct Order {
  uint32_t index = 0;  // In the stream.
  uint32_t origin = 0;
  Fingerprint id = 0;

  std::shared_ptr<const plan::Piece> piece;   // For a part. Null until the piece is known.
  const engine::StagedPiece* copy = nullptr;  // For a copy.

  uint64_t size_bytes = 0;
  std::optional<uint64_t> offset_bytes;  // If the origin has it as one range.
  std::optional<uint64_t> checksum;      // If it is known yet.

  std::optional<uint64_t> base_checksum;  // Of the same piece in the version that the reader has.
  std::optional<engine::StagedPiece::Base> base_copy;

  bool is_for_cpu = false;  // A GPU has tried to prepare it, and could not.

  // Where the ports read the piece in place. If null, the piece is copied to a slot.
  RegionRef in_place;

  bool needs_slot() const { return in_place == nullptr; }
  bool is_unchanged() const { return checksum.has_value() && checksum == base_checksum; }
};

// What a stream has to serve.
struct Orders {
  std::vector<Origin> origins;
  std::vector<Order> orders;
  std::vector<uint32_t> declined;   // The pieces that a relay does not have, and will not wait for.
  uint32_t most_delta_percent = 0;  // Of a piece. Zero if no delta is to be tried.
};

// Checks the sizes of the request's lists. The functions below rely on that.
absl::Status CheckOpen(const wire::Read::Open& open);

// Finds the pieces that `open` asks for. A holder's `origins` are its parts, in the request's
// order, and a relay's are its copies. `base_copies` are a relay's copies of the version that the
// reader has. Blocks.
Orders ListOrders(const wire::Read::Open& open, std::vector<Origin> origins,
                  const std::vector<engine::PieceTableRef>& base_copies);

// Validates the reader's descriptions, one for each order, and completes the orders from them. Also
// adds the pieces to each part's Demand. Blocks.
absl::Status Describe(const std::vector<Origin>& origins,
                      const std::vector<wire::Piece>& descriptions, std::vector<Order>& orders);

// Whether a reader with that ticket may wait for a relay's piece.
bool IsOnItsWay(const engine::StagedPiece& piece, uint64_t ticket);

// Whether the piece has changed, and this node has the reader's earlier version of it to make a
// delta against.
bool HasBase(const Origin& origin, const Order& order);

// The piece's bytes in the reader's earlier version, if they lie in one range. Otherwise the
// result's buffer is null.
memory::BufferRange FindBase(const Origin& origin, const Order& order);

}  // namespace rdmad::serve
