#pragma once

#include <memory>

#include "client/tensors/place.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// A segment, as this process maps it.
class MappedSegment {
 public:
  // `gpu` is the one that will copy to or from it, if any. A host segment is then pinned for it, if
  // that can be done.
  static absl::StatusOr<std::shared_ptr<const MappedSegment>> Make(const v1::MapResponse& described,
                                                                   int fd, Access access, Gpu* gpu);

  std::byte* data() const { return on_gpu_ != nullptr ? on_gpu_->data() : on_host_.data(); }
  uint64_t size_bytes() const { return size_bytes_; }
  const tensors::Place& place() const { return place_; }

 private:
  uint64_t size_bytes_ = 0;
  tensors::Place place_;
  std::unique_ptr<GpuMemory> on_gpu_;
  Mapping on_host_;
  std::shared_ptr<void> pin_;  // After the mapping, so that it goes first.
};

using MappingRef = std::shared_ptr<const MappedSegment>;

}  // namespace rdmad::session
