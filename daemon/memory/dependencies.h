#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/mailbox.h"
#include "daemon/memory/quota.h"

namespace rdmad::gpu {
class Gpus;
}  // namespace rdmad::gpu

namespace rdmad::metrics {
class Monitor;
}  // namespace rdmad::metrics

namespace rdmad::memory {

class Memory;

// What Memory and its jobs use of the rest of the node. Memory owns it, and its jobs refer to that.
struct Dependencies {
  ActorRef<Memory> memory;
  ActorRef<metrics::Monitor> monitor;

  std::string node_name;
  std::shared_ptr<gpu::Gpus> gpus;  // For workers.

  uint64_t host_memory_bytes = 0;
  bool owns_pages = false;
  bool prepares_segments = false;
  std::optional<uint64_t> gpu_memory_bytes;  // For each GPU.
  std::vector<Quota> quotas;
  size_t max_spare_segments = SIZE_MAX;  // In host memory, where each holds a descriptor.
};

}  // namespace rdmad::memory
