#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/serve/exposure.h"
#include "daemon/serve/order.h"

// The work that some pieces need before they can be offered: packing, hashing or encoding a delta.
// A snapshot that was arranged for its reader needs only deltas, if anything.

namespace rdmad::serve {

// A piece that is ready to be read.
struct Ready {
  uint32_t index = 0;
  uint64_t checksum = 0;
  std::optional<uint32_t> delta_bytes;
  RegionRef region;  // Null if the piece is unchanged.
  uint64_t offset_bytes = 0;
  uint64_t wire_bytes = 0;

  static Ready InPlace(const Order& order) {
    return {order.index,
            order.checksum.value(),
            std::nullopt,
            order.in_place,
            order.offset_bytes.value() - order.in_place->slice.offset_bytes,
            order.size_bytes};
  }
  static Ready Unchanged(const Order& order) { return {order.index, order.checksum.value(), 0}; }
};

// One job for a worker: some orders of one origin.
struct Preparation {
  enum class Kind : uint8_t {
    kOnHost,       // The CPU works on the origin's home.
    kOnGpu,        // Its GPU packs and hashes pieces, which NICs then read from there.
    kDeltasOnGpu,  // Its GPU writes deltas to slots on the host.
  };

  bool TriesDelta(const Order& order) const;
  uint64_t MostDeltaBytes(const Order& order) const {
    return order.size_bytes * most_delta_percent / 100;
  }

  // The room that the order needs in a slot: for the piece if it must be copied there, or else for
  // its likely delta.
  uint64_t RoomFor(const Order& order) const;

  Kind kind = Kind::kOnHost;
  Origin origin;
  memory::BufferRef buffer;
  uint32_t most_delta_percent = 0;
  std::vector<Order> orders;
  std::vector<Slice> slots;  // Enough to hold the orders, in sequence.
  Ports ports;
  absl::Time started;
  engine::RailSet slot_rails = engine::kAllRails;
};

struct Prepared {
  std::vector<Ready> ready;
  std::vector<Order> left;  // Orders that another job must prepare.
  absl::Status damage;      // An error if the origin differs from what the trainer hashed.
  std::optional<Obstacle> obstacle;
};

// Pieces in a slot start on a multiple of this.
inline constexpr uint64_t kSlotAlignmentBytes = 64;

// The blocks of the part that must be checked before this order is hashed. Empty if the order has a
// checksum. If another reader has had the same range, this sets the order's checksum from the memo.
absl::StatusOr<std::vector<size_t>> FindBlocksToCheck(const Preparation& job, Order& order);
void NoteChecksum(const Preparation& job, Order& order, uint64_t checksum);

// Blocks.
Prepared PrepareOnHost(Preparation job);

}  // namespace rdmad::serve
