#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "daemon/planner/piece.h"
#include "daemon/transfer/landing_pool.h"
#include "daemon/transfer/read_window.h"
#include "daemon/transfer/throttle.h"

namespace rdmad {

class Fetch;

// What reports call the transport of bytes that were pushed on this node.
inline constexpr const char* kSameNode = "shm";

// A piece, and its place in a staging segment.
struct StagedPiece {
  const Piece* piece = nullptr;
  uint64_t offset_bytes = 0;
  std::string transport;  // Set once the bytes are in place and have passed their checksum.
  std::optional<uint64_t> checksum;  // Its holder's, if it came over a rail. Relays forward that.
  const Fetch* fetch = nullptr;      // What is bringing it, if it has yet to arrive.
  bool being_read = false;           // No other read may target it meanwhile (PINNED).

  bool arrived() const { return !transport.empty(); }
  Slice In(SegmentRef segment) const {
    return {std::move(segment), offset_bytes, piece->size_bytes};
  }
};

// Told of each piece that has arrived, or that failed its checksum.
using OnPiece = std::function<void(StagedPiece& piece, bool intact)>;

// What all of a node's fetches share.
struct Receiver {
  LandingPool landing;
  Throttle throttle;
  ReadWindow window;
  uint64_t bytes = 0;
  uint64_t checksum_failures = 0;
  bool draining = false;  // No stage may begin.
};

}  // namespace rdmad
