#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "common/mutex.h"
#include "daemon/actor/runtime.h"
#include "transports/segment.h"

namespace rdmad::gpu {
class Gpus;
}  // namespace rdmad::gpu

namespace rdmad::memory {

// Where a buffer's bytes are. Holding this keeps the GPU extent from being dropped.
struct Extents {
  bool IsOnGpu(uint64_t offset_bytes, uint64_t size_bytes) const {
    return on_gpu != nullptr && offset_bytes + size_bytes <= gpu_bytes;
  }

  // Returns the GPU slice if the whole range is in the extent, and otherwise the home's. For a
  // range that crosses the extent's end, use Buffer::ReadAtHome.
  Slice Find(uint64_t offset_bytes, uint64_t size_bytes) const {
    return {IsOnGpu(offset_bytes, size_bytes) ? on_gpu : home, offset_bytes, size_bytes};
  }

  SegmentRef home;
  SegmentRef on_gpu;  // May be null. It has the first `gpu_bytes`, at the same offsets.
  uint64_t gpu_bytes = 0;
};

// The memory of a part or a copy. Its *home* is a host segment with room for all of it. As much of
// its start as there is room for may lie in an *extent* on a GPU, and the rest *spills* to the
// home.
//
// Bytes that were written only to the GPU are *written back* to the home when something needs them
// there, or when the GPU is idle. The extent is then only a cache, and can be dropped. Thread-safe.
class Buffer {
 public:
  // `gpus` is needed only with an extent.
  explicit Buffer(Extents extents, std::shared_ptr<gpu::Gpus> gpus = nullptr);

  const SegmentRef& home() const { return home_; }
  Extents Hold() const;

  // The extent's GPU and size. Empty and zero if the buffer has no extent.
  std::string gpu() const;
  uint64_t gpu_bytes() const;

  // Records that these bytes are in the extent but not in the home. They must never change again.
  void MarkOnlyOnGpu(uint64_t offset_bytes, uint64_t size_bytes);

  bool IsAtHome(uint64_t offset_bytes, uint64_t size_bytes) const;
  bool IsAllAtHome() const { return IsAtHome(0, home_->size_bytes()); }

  // Which workers should call ReadAtHome and ReadFrom.
  Work WorkToRead(Work at_home = Work::kCompute) const {
    return IsAllAtHome() ? at_home : Work::kGpu;
  }

  // Returns the range in the home, where the CPU and any NIC can read it. Blocks if the bytes must
  // first be written back.
  absl::StatusOr<Slice> ReadAtHome(uint64_t offset_bytes, uint64_t size_bytes);

  // Returns the range in the extent, if `reader` can reach that GPU, and otherwise as ReadAtHome.
  absl::StatusOr<Slice> ReadFrom(const Gpu& reader, uint64_t offset_bytes, uint64_t size_bytes);

  // ---- For the GpuCache

  struct Occupancy {
    uint64_t size_bytes = 0;  // Of the extent's segment. Zero if there is none.
    bool is_held = false;
  };
  Occupancy MeasureExtent() const;

  // Writes back one batch, if any is left. Blocks.
  absl::Status WriteBackSome();

  // Writes everything back, and then drops the extent unless someone holds it. Blocks.
  absl::Status DropExtent();

 private:
  using Ranges = std::map<uint64_t, uint64_t>;  // From each start to its end. No two are adjacent.

  // The first range that ends after `offset_bytes`.
  Ranges::const_iterator FindOnlyOnGpu(uint64_t offset_bytes) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status WriteBack(uint64_t start, uint64_t end);

  const SegmentRef home_;
  const std::shared_ptr<gpu::Gpus> gpus_;  // Null if it never had an extent.
  mutable Mutex mutex_;
  CondVar written_;
  SegmentRef on_gpu_ ABSL_GUARDED_BY(mutex_);
  uint64_t gpu_bytes_ ABSL_GUARDED_BY(mutex_);
  Ranges only_on_gpu_ ABSL_GUARDED_BY(mutex_);
  bool is_writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stuck_ ABSL_GUARDED_BY(mutex_) = false;
};
using BufferRef = std::shared_ptr<Buffer>;

// A range of a buffer.
struct BufferRange {
  absl::StatusOr<Slice> ReadAtHome() const { return buffer->ReadAtHome(offset_bytes, size_bytes); }
  absl::StatusOr<Slice> ReadFrom(const Gpu& reader) const {
    return buffer->ReadFrom(reader, offset_bytes, size_bytes);
  }

  BufferRef buffer;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

}  // namespace rdmad::memory
