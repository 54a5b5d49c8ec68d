#pragma once

#include <cstdint>
#include <string>

#include "daemon/planner/piece.h"

namespace rdmad {

// A piece, and its place in a staging segment.
struct StagedPiece {
  const Piece* piece = nullptr;
  uint64_t offset_bytes = 0;
  std::string transport;  // Set once the bytes are in place and have passed their checksum.
};

}  // namespace rdmad
