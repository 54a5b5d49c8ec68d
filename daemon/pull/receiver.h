#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "daemon/engine/share.h"
#include "daemon/engine/throttle.h"
#include "daemon/pull/delta_policy.h"

namespace rdmad::pull {

// What reports call the transport of bytes that were pushed on this node.
inline constexpr const char* kSameNode = "shm";

// What all of a node's fetches share.
struct Receiver {
  engine::Throttle throttle;
  DeltaPolicy deltas;

  std::shared_ptr<std::atomic<uint64_t>> bytes = std::make_shared<std::atomic<uint64_t>>(0);
  std::map<ModelKey, engine::Share::Total::weak_type> shares;
  uint64_t checksum_failures = 0;
  bool draining = false;  // No pull may begin.
};

}  // namespace rdmad::pull
