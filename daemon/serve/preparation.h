#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/serve/exposure.h"
#include "daemon/serve/order.h"

// The work that some pieces need before they can be offered: to be packed, hashed or made into
// deltas. A snapshot that was arranged for its reader needs none of it, unless for deltas.

namespace rdmad::serve {

// A piece that is ready to be read.
struct Ready {
  uint32_t index = 0;
  uint64_t checksum = 0;
  std::optional<uint32_t> delta_bytes;
  RegionRef region;  // Null if the piece is unchanged.
  uint64_t offset_bytes = 0;
  uint64_t wire_bytes = 0;

  static Ready InPlace(const Order& order, RegionRef region) {
    return {order.index,       order.checksum.value(),     std::nullopt,
            std::move(region), order.offset_bytes.value(), order.size_bytes};
  }
  static Ready Unchanged(const Order& order) { return {order.index, order.checksum.value(), 0}; }
};

// Some orders of one origin.
struct Preparation {
  // An order needs room in a slot for its bytes, or else for the delta that it may become.
  bool IsCopied(const Order& order) const { return !order.offset_bytes || in_place == nullptr; }
  bool TriesDelta(const Order& order) const;

  Origin origin;
  SegmentRef segment;
  RegionRef in_place;  // All of the segment. Null if every piece must be copied from it.
  uint32_t most_delta_percent = 0;

  std::vector<Order> orders;
  std::vector<Slice> slots;  // Enough for those that are copied, in order, and for some deltas.
  Ports ports;
  absl::Time started;
  engine::RailSet slot_rails = engine::kAllRails;
};

struct Prepared {
  std::vector<Ready> ready;
  std::vector<Order> left;  // There was no room for their deltas.
  absl::Status damage;      // Set instead if the origin is not what the trainer hashed.
  std::optional<Obstacle> obstacle;
};

// Pieces in a slot start on a multiple of this.
inline constexpr uint64_t kSlotAlignmentBytes = 64;

// Blocks.
Prepared Prepare(gpu::Gpus& gpus, Preparation job);

}  // namespace rdmad::serve
