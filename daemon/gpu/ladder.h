#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "common/mutex.h"
#include "daemon/gpu/proximity.h"
#include "transports/transport.h"

namespace rdmad::gpu {

// How an RDMA port gets at one GPU's memory.
struct Rung {
  std::optional<GpuDirect> direct;  // Nothing if bytes must pass through host memory.
  std::optional<Finding> finding;   // What ruled out the rungs above.

  const char* name() const;  // "dma-buf", "peermem" or "host"
};

// Finds the highest rung that works for each GPU and port, when it is first needed, and remembers
// it until the port is opened anew. Thread-safe, and all of it blocks.
class GpuLadder {
 public:
  explicit GpuLadder(const Proximity& proximity) : proximity_(proximity) {}

  // Registers a GPU segment with the port. An error means: go through host memory, and this is why.
  absl::Status Reach(const std::shared_ptr<Port>& port, const SegmentRef& segment);

  // Tests again what has failed before, since it may have been fixed.
  Rung Reexamine(const std::shared_ptr<Port>& port, const std::shared_ptr<Gpu>& gpu);

  // For a rung over which damaged weights came. The fault may lie elsewhere, so it lasts a minute.
  void Distrust(const std::shared_ptr<Port>& port, const GpuInfo& gpu);

 private:
  struct Pair {
    std::weak_ptr<Port> port;
    Mutex mutex;
    std::optional<Rung> rung ABSL_GUARDED_BY(mutex);
    std::optional<absl::Time> distrusted_until ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<Pair> FindPair(const std::shared_ptr<Port>& port, const GpuInfo& gpu);
  Rung Settle(Pair& pair, Port& port, const std::shared_ptr<Gpu>& gpu)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(pair.mutex);
  static Rung Climb(Port& port, const std::shared_ptr<Gpu>& gpu);

  const Proximity& proximity_;
  Mutex mutex_;
  // By GPU and port.
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Pair>> pairs_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::gpu
