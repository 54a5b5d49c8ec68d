#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/gpu/gpus.h"
#include "daemon/parts/versions.h"
#include "daemon/plan/piece.h"
#include "transports/finding.h"
#include "transports/transport.h"

namespace rdmad::serve {

// One piece that a peer has asked for, on its way to being offered. It comes from a part of this
// node's, or else from a copy that this node fetched.
struct Order {
  // What the reader has of the same piece in another version.
  struct Base {
    std::optional<uint64_t> checksum;
    uint64_t most_delta_bytes = 0;
    // At most one of these is set: if it wants a delta, and this node has that version too.
    parts::PartRef part;
    Slice copy;

    const SegmentRef& segment() const { return part != nullptr ? part->segment : copy.segment; }
  };

  parts::PartRef part;
  plan::Cuts cuts;
  Slice copy;

  plan::PieceLocation location;  // With no offset, it goes through a slot of the pool.
  SegmentRef pack_space;         // Null for the host's pool.
  std::optional<Finding> host_staging;
  Base base;
  Slice slot;   // Of the pool, for as long as it needs one.
  Slice slice;  // What is offered: the piece, or its delta.
  std::optional<uint64_t> delta_bytes;
  std::optional<uint64_t> checksum;  // A copy comes with its holder's.
  Grant grant;

  const SegmentRef& segment() const { return part != nullptr ? part->segment : copy.segment; }
  bool NeedsSlot() const { return !location.offset_bytes || base.segment() != nullptr; }
};

// Validates what a peer asks of the parts that it has leased.
absl::StatusOr<std::vector<Order>> ParseOrders(const wire::Supply& supply,
                                               const parts::Lease& lease);

// For the piece of that index. Its number of bases has been validated.
Order::Base ReadBase(const wire::Supply& supply, int index, uint64_t piece_bytes);

// Which workers should do the following.
Work WorkFor(const std::vector<Order>& orders, Work on_host);

// Decides which orders `port` can read in place, and registers those. Blocks.
absl::Status RegisterOrders(gpu::Gpus& gpus, const std::shared_ptr<Port>& port,
                            std::vector<Order>& orders);

// Fills and hashes each order's slice, makes it a delta if that pays, and exposes it. Blocks.
absl::Status FulfilOrders(gpu::Gpus& gpus, Port& port, std::vector<Order>& orders);

}  // namespace rdmad::serve
