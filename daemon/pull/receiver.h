#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "daemon/engine/share.h"
#include "daemon/engine/slot_pool.h"
#include "daemon/engine/throttle.h"
#include "daemon/pull/delta_policy.h"
#include "daemon/pull/fetch_split.h"

namespace rdmad::pull {

// What reports call the transport of bytes that were pushed on this node.
inline constexpr const char* kSameNode = "shm";

// What all of a node's fetches share.
struct Receiver {
  engine::Throttle throttle;
  DeltaPolicy deltas;

  std::shared_ptr<std::atomic<uint64_t>> bytes = std::make_shared<std::atomic<uint64_t>>(0);
  // By model and port.
  std::map<std::pair<ModelKey, std::string>, engine::Share::Total::weak_type> shares;
  // For pieces whose target a NIC could not register. These slots are separate from those that
  // peers read from, or two nodes could deadlock, each waiting for the other's.
  std::shared_ptr<engine::SlotPool> slots = std::make_shared<engine::SlotPool>();
  GpuReaders gpu_readers;
  uint64_t checksum_failures = 0;
  bool draining = false;  // No pull may begin.
};

}  // namespace rdmad::pull
