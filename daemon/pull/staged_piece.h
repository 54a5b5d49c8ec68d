#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "daemon/catalog/model_record.h"
#include "daemon/engine/landing_pool.h"
#include "daemon/engine/read_window.h"
#include "daemon/engine/throttle.h"
#include "daemon/plan/piece.h"
#include "daemon/pull/delta_policy.h"

namespace rdmad::pull {

class PeerFetch;

// What reports call the transport of bytes that were pushed on this node.
inline constexpr const char* kSameNode = "shm";

// A piece, and its place in a staging segment.
struct StagedPiece {
  // The same piece of another version. It does not keep that version's memory from being evicted.
  struct Base {
    std::weak_ptr<const SegmentRef> segment;  // Expires with its staging, even if reads hold it.
    uint64_t offset_bytes = 0;
    uint64_t checksum = 0;
    catalog::VersionId version = {};
    uint64_t part = 0;
  };

  const plan::Piece* piece = nullptr;
  uint64_t offset_bytes = 0;
  std::string transport;  // Set once the bytes are in place and have passed their checksum.
  std::optional<uint64_t> checksum;  // Its holder's, if it came over a rail. Relays forward that.
  const PeerFetch* fetch = nullptr;  // What is bringing it, if it has yet to arrive.
  bool being_read = false;           // No other read may target it meanwhile (PINNED).

  std::optional<Base> base;
  std::optional<uint64_t> delta_bytes;  // If it was rebuilt from that.

  bool arrived() const { return !transport.empty(); }
  uint64_t wire_bytes() const { return delta_bytes.value_or(piece->size_bytes); }
  Slice In(SegmentRef segment) const {
    return {std::move(segment), offset_bytes, piece->size_bytes};
  }
  // Forgets a base that has been evicted, and then returns a slice of no segment.
  Slice HoldBase() {
    if (const auto held = base ? base->segment.lock() : nullptr; held && *held) {
      return {*held, base->offset_bytes, piece->size_bytes};
    }
    base.reset();
    return {};
  }
};

// Told of each piece that has arrived, or that failed its checksum.
using OnPiece = std::function<void(StagedPiece& piece, bool intact)>;

// What all of a node's fetches share.
struct Receiver {
  engine::LandingPool landing;
  engine::Throttle throttle;
  engine::ReadWindow window;
  DeltaPolicy deltas;
  uint64_t bytes = 0;
  uint64_t checksum_failures = 0;
  bool draining = false;  // No stage may begin.
};

}  // namespace rdmad::pull
