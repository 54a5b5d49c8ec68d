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

// Memory of this node's that pieces are served from: a part, or else a copy that it has fetched.
struct Origin {
  parts::PartRef part;
  engine::PieceTableRef copy;

  // The same rank's part of the version that the reader has. No delta keeps that from going.
  std::weak_ptr<const parts::Part> base_part;

  // Null for a copy that has no memory yet, or is withdrawn.
  memory::BufferRef buffer() const { return part != nullptr ? part->buffer : copy->buffer(); }
};

// One piece that a reader has asked for, and what is known of it so far.
struct Order {
  uint32_t index = 0;  // In the stream.
  uint32_t origin = 0;
  Fingerprint id = 0;

  std::shared_ptr<const plan::Piece> piece;   // Of a part. Null until the reader describes it.
  const engine::StagedPiece* copy = nullptr;  // Of a copy.

  uint64_t size_bytes = 0;
  std::optional<uint64_t> offset_bytes;  // If the origin has it as one range.
  std::optional<uint64_t> checksum;      // If the trainer's client, or the holder, has taken it.

  std::optional<uint64_t> base_checksum;  // Of the same piece in the version that the reader has.
  std::optional<engine::StagedPiece::Base> base_copy;

  bool is_for_cpu = false;  // A GPU has tried to prepare it.

  // Where the ports read it, if it has an offset. With none, it is copied to a slot.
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

// Checks the sizes of the request's lists, which the rest of this relies on.
absl::Status CheckOpen(const wire::Read::Open& open);

// Finds the pieces that `open` asks for. A holder's origins are its parts, in the request's order,
// and a relay's are its copies. `base_copies` are a relay's, of the version that the reader has.
// Blocks.
Orders ListOrders(const wire::Read::Open& open, std::vector<Origin> origins,
                  const std::vector<engine::PieceTableRef>& base_copies);

// Completes orders with the reader's descriptions of their pieces, which it validates, and tells
// each part's Demand of them. There is one for each order. Blocks.
absl::Status Describe(const std::vector<Origin>& origins,
                      const std::vector<wire::Piece>& descriptions, std::vector<Order>& orders);

// Whether a reader with that ticket may wait for a relay's piece.
bool IsOnItsWay(const engine::StagedPiece& piece, uint64_t ticket);

// Whether this node has the earlier version of a piece that has changed, to make a delta against.
bool HasBase(const Origin& origin, const Order& order);

// That earlier version, if it lies in one range. Otherwise the result has no buffer.
memory::BufferRange FindBase(const Origin& origin, const Order& order);

}  // namespace rdmad::serve
