#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/piece_table.h"
#include "daemon/engine/striper.h"
#include "transports/transport.h"

namespace rdmad::engine {

// Memory that a source has exposed.
struct RemoteRegion {
  RailSet rails = 0;                 // The rails that can read it. Not empty.
  std::vector<RemoteSlice> by_rail;  // One entry for each of the stream's rails.

  // The source keeps the region's contents until the last reference to this is gone.
  std::shared_ptr<const void> hold;
};

// Where a source has a piece ready, and what its checksum must be.
struct Offer {
  StagedPiece* piece = nullptr;
  uint32_t index = 0;  // Of the piece, in the stream.
  uint64_t checksum = 0;

  // If set, the source offers a delta of this size against `base`. Zero means that the piece is
  // unchanged, and then `region` is null.
  std::optional<uint32_t> delta_bytes;
  StagedPiece::Base base;

  std::shared_ptr<const RemoteRegion> region;
  uint64_t offset_bytes = 0;

  uint64_t wire_bytes() const { return delta_bytes ? *delta_bytes : piece->piece->size_bytes; }
};

}  // namespace rdmad::engine
