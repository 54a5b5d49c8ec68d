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

// How an RDMA port reaches one GPU's memory. The rungs of the GPUDirect *ladder* are, best first:
// dma-buf, nvidia_peermem, and staging through host memory.
struct Rung {
  std::optional<GpuDirect> direct;  // Nothing if bytes must pass through host memory.
  std::optional<Finding> finding;   // What ruled out the rungs above.

  const char* name() const;  // "dma-buf", "peermem" or "host"
};

// Finds the best rung that works for each pair of GPU and port, on first use, and remembers it
// until the port is reopened. Thread-safe. Any method may block.
class GpuLadder {
 public:
  explicit GpuLadder(const Proximity& proximity) : proximity_(proximity) {}

  // Registers a GPU segment with the port. On an error, which says why, the caller must stage
  // through host memory.
  absl::Status Reach(const std::shared_ptr<Port>& port, const SegmentRef& segment);

  // Returns the pair's rung, and first repeats a test that failed, since the cause may be fixed.
  Rung Reexamine(const std::shared_ptr<Port>& port, const std::shared_ptr<Gpu>& gpu);

  // Stops using GPUDirect for a pair, after damaged weights arrived that way. The fault may lie
  // elsewhere, so the pair is tested again after a minute.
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
