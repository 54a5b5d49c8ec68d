#pragma once

#include <memory>

#include "client/tensors/place.h"
#include "kernels/gpu/pinned_mapping.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// A segment of the daemon's memory, mapped into this process.
class MappedSegment {
 public:
  // `gpu` is the GPU that will copy to or from the segment, or null. Returns UNIMPLEMENTED if the
  // segment is on that GPU and CUDA refuses to share it with this process.
  static absl::StatusOr<std::shared_ptr<const MappedSegment>> Make(const v1::MapResponse& described,
                                                                   int fd, Access access, Gpu* gpu);

  std::byte* data() const { return bytes_.data(); }
  uint64_t size_bytes() const { return bytes_.size(); }
  bool is_for_gpu() const { return gpu_ != nullptr; }
  bool is_on_gpu() const { return on_gpu_ != nullptr; }

  // Returns which processors can copy to or from a range. A range of host memory is first pinned
  // for the GPU. If pinning fails, only the CPU can reach the range, and `host_staging` is set to
  // why.
  tensors::Place Reach(uint64_t offset_bytes, uint64_t size_bytes, std::string& host_staging) const;

  // Warms up a host segment before its first use: fills its page tables, or pins the chunks that
  // are pinned in `predecessor`. Slow. Stops early if `is_wanted` returns false.
  void PrepareLike(const MappedSegment& predecessor, Access access,
                   absl::FunctionRef<bool()> is_wanted) const;

 private:
  Gpu* gpu_ = nullptr;
  std::span<std::byte> bytes_;

  // Exactly one of these three owns the memory.
  std::unique_ptr<GpuMemory> on_gpu_;
  std::unique_ptr<PinnedMapping> pinned_;
  Mapping plain_;
};
using MappingRef = std::shared_ptr<const MappedSegment>;

// Returns the `host_staging` text for an UNIMPLEMENTED from MappedSegment::Make.
std::string ExplainUnshared(const absl::Status& error);

}  // namespace rdmad::session
