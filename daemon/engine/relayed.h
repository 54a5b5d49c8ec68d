#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "daemon/base/model_key.h"
#include "daemon/wire/peer.pb.h"
#include "transports/segment.h"

namespace rdmad::engine {

// What a node can pass on of the pieces that a peer asked for.
struct Relayed {
  struct Checked {
    Slice slice;
    uint64_t checksum = 0;  // The holder's, so that no relay can bless damage (CHECKED).
    Slice base;             // This node's copy of the base that the peer named, if it has one.
  };

  ModelKey model;
  std::optional<uint64_t> version;  // These two are set if any piece was found.
  // One for each, and empty where it is declined. With none at all, the peer should ask again.
  std::vector<std::optional<Checked>> pieces;
  wire::Offers::Wait wait = wire::Offers::NONE;
};

}  // namespace rdmad::engine
