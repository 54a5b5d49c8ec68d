#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/planner/piece.h"
#include "daemon/store/versions.h"
#include "transports/finding.h"
#include "transports/transport.h"

namespace rdmad {

class Gpus;

// One piece that a peer has asked for, on its way to being offered. It comes from a part of this
// node's, or else from a copy that this node fetched.
struct Order {
  PartRef part;
  Cuts cuts;
  Slice copy;

  PieceLocation location;  // With no offset, it goes through a slot of the pool.
  SegmentRef pack_space;   // Null for the host's pool.
  std::optional<Finding> host_staging;
  Slice slice;
  std::optional<uint64_t> checksum;  // A copy comes with its holder's.
  Grant grant;

  const SegmentRef& segment() const { return part != nullptr ? part->segment : copy.segment; }
};

// Validates what a peer asks of the parts that it has leased.
absl::StatusOr<std::vector<Order>> ParseOrders(const wire::Supply& supply, const Lease& lease);

// Which workers should do the following.
Work WorkFor(const std::vector<Order>& orders, Work on_host);

// Decides which orders `port` can read in place, and registers those. Blocks.
absl::Status RegisterOrders(Gpus& gpus, const std::shared_ptr<Port>& port,
                            std::vector<Order>& orders);

// Fills, hashes and exposes each order's slice. Blocks.
absl::Status FulfilOrders(Gpus& gpus, Port& port, std::vector<Order>& orders);

}  // namespace rdmad
