#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/mutex.h"
#include "daemon/gpu/ladder.h"
#include "kernels/gpu/pinned_mapping.h"

namespace rdmad::gpu {

// The daemon's access to the node's GPUs. The driver is loaded when a GPU is first asked for. A
// CUDA context costs hundreds of megabytes, so it lasts only while a segment or a job refers to its
// Gpu. Thread-safe. Any method may block.
class Gpus {
 public:
  using DriverLoader = std::function<absl::StatusOr<std::shared_ptr<GpuDriver>>()>;

  Gpus(DriverLoader load, Proximity::Loader topology)
      : load_(std::move(load)), proximity_(std::move(topology)) {}

  absl::StatusOr<std::shared_ptr<GpuDriver>> Driver();
  absl::StatusOr<GpuInfo> Find(const std::string& uuid);
  absl::StatusOr<std::shared_ptr<Gpu>> Open(const std::string& uuid);

  Proximity& proximity() { return proximity_; }
  GpuLadder& ladder() { return ladder_; }

  // The GPUs that are already open.
  std::vector<std::shared_ptr<Gpu>> ListOpen();

  // The methods below need an open GPU. What they return is valid only while that GPU stays open.

  // The segment on the GPU in which pieces are packed for a NIC to read.
  absl::StatusOr<SegmentRef> PackSpace(const Gpu& gpu);

  // Pins a slice of host memory, and returns its address for the GPU, or null if pinning failed.
  // The slice stays pinned until the segment is discarded.
  std::byte* Pin(const Gpu& gpu, const Slice& slice);

 private:
  struct InUse;
  class PinHandle;
  struct Slot {
    Mutex mutex;                  // So that a GPU which is slow to open holds up no other (ALONE).
    std::weak_ptr<InUse> in_use;  // Guarded by Gpus::mutex_.
  };

  absl::StatusOr<std::shared_ptr<InUse>> Use(const std::string& uuid);

  const DriverLoader load_;
  Mutex mutex_;
  std::shared_ptr<GpuDriver> driver_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Slot> slots_ ABSL_GUARDED_BY(mutex_);  // By UUID.
  Proximity proximity_;
  GpuLadder ladder_{proximity_};
};

}  // namespace rdmad::gpu
