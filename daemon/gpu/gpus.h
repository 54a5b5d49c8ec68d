#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "common/mutex.h"
#include "daemon/gpu/ladder.h"

namespace rdmad::gpu {

// How much of a GPU with `total_bytes` the daemon may use. `setting` is --gpu-memory.
inline uint64_t GpuBudget(std::optional<uint64_t> setting, uint64_t total_bytes) {
  return setting.value_or(total_bytes / 10);
}

// The daemon's hold on the node's GPUs. The driver is loaded when one is first asked for. A context
// costs hundreds of megabytes, so it lasts only while a segment or a job refers to its Gpu.
// Thread-safe, and all of it blocks.
class Gpus {
 public:
  absl::StatusOr<std::shared_ptr<GpuDriver>> Driver();
  absl::StatusOr<GpuInfo> Find(const std::string& uuid);
  absl::StatusOr<std::shared_ptr<Gpu>> Open(const std::string& uuid);

  GpuLadder& ladder() { return ladder_; }

  // The rest is for a GPU that is open, and what it makes lasts as long as that.

  // Where pieces are packed for a NIC to read. Every call must ask for the same size.
  absl::StatusOr<SegmentRef> PackSpace(const Gpu& gpu, uint64_t size_bytes);

  // Where the GPU can reach a fixed pool in host memory, or null if that could not be pinned.
  std::byte* PinPool(const Gpu& gpu, const Segment& pool);

 private:
  struct PinnedPool {
    Mapping mapping;  // Its own, since CUDA pins an address for only one context.
    std::shared_ptr<void> pin;
  };
  struct InUse {
    std::shared_ptr<Gpu> gpu;
    Mutex mutex;
    SegmentRef pack_space ABSL_GUARDED_BY(mutex);
    std::map<std::shared_ptr<const void>, PinnedPool> pools ABSL_GUARDED_BY(mutex);
  };
  struct Slot {
    Mutex mutex;  // So that a GPU which is slow to open holds up no other (ALONE).
    std::weak_ptr<InUse> in_use ABSL_GUARDED_BY(mutex);
  };

  absl::StatusOr<std::shared_ptr<InUse>> Use(const std::string& uuid);

  Mutex mutex_;
  std::shared_ptr<GpuDriver> driver_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Slot> slots_ ABSL_GUARDED_BY(mutex_);  // By UUID.
  GpuLadder ladder_;
};

}  // namespace rdmad::gpu
