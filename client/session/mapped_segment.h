#pragma once

#include <memory>

#include "client/tensors/place.h"
#include "kernels/gpu/pinned_mapping.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// A segment, as this process maps it.
class MappedSegment {
 public:
  // `gpu` is the one that will copy to or from it, if any. UNIMPLEMENTED means that the segment is
  // on that GPU, and that CUDA will not share it with this process.
  static absl::StatusOr<std::shared_ptr<const MappedSegment>> Make(const v1::MapResponse& described,
                                                                   int fd, Access access, Gpu* gpu);

  std::byte* data() const { return bytes_.data(); }
  uint64_t size_bytes() const { return bytes_.size(); }
  bool is_for_gpu() const { return gpu_ != nullptr; }
  bool is_on_gpu() const { return on_gpu_ != nullptr; }

  // What can copy to or from a range. One of host memory is first pinned for the GPU, and if that
  // fails, `host_staging` says so.
  tensors::Place Reach(uint64_t offset_bytes, uint64_t size_bytes, std::string& host_staging) const;

  // For host memory: does ahead of time what the first use of a like mapping had to wait for. Slow.
  void PrepareLike(const MappedSegment& predecessor, Access access,
                   absl::FunctionRef<bool()> is_wanted) const;

 private:
  Gpu* gpu_ = nullptr;
  std::span<std::byte> bytes_;

  // It is one of these.
  std::unique_ptr<GpuMemory> on_gpu_;
  std::unique_ptr<PinnedMapping> pinned_;
  Mapping plain_;
};
using MappingRef = std::shared_ptr<const MappedSegment>;

// The `host_staging` for such an UNIMPLEMENTED.
std::string ExplainUnshared(const absl::Status& error);

}  // namespace rdmad::session
