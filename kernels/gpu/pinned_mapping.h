#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/mapping.h"
#include "common/mutex.h"
#include "common/units.h"
#include "kernels/gpu/driver.h"

namespace rdmad {

// A mapping of host memory whose pinned parts one GPU can access, at the same addresses as the CPU.
// Pinning takes about as long as filling the pages, so it is done in chunks, on demand.
// Thread-safe.
class PinnedMapping {
 public:
  // A copy engine's copy must lie within one chunk. A kernel's may span several.
  static constexpr uint64_t kChunkBytes = 64 * kMiB;

  // Maps all of `fd`, and pins none of it. If the GPU cannot pin read-only memory, `fd` must allow
  // writing even for read-only `access`. `context` must outlive the result.
  static absl::StatusOr<std::unique_ptr<PinnedMapping>> Make(int fd, Access access,
                                                             GpuContext& context);

  const Mapping& mapping() const { return mapping_; }

  // Pins the chunks of a range within the mapping. After one failure, no further chunk is tried.
  absl::Status Pin(uint64_t offset_bytes, uint64_t size_bytes);

  // The offsets of the chunks that are pinned.
  std::vector<uint64_t> ListPinned() const;

 private:
  PinnedMapping(Mapping mapping, Access access, GpuContext& context);

  absl::StatusOr<std::shared_ptr<void>> PinChunk(uint64_t chunk) const;

  const Mapping mapping_;
  const Access access_;
  GpuContext& context_;
  mutable Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // Declared after the mapping, so that the pins are released first.
  std::vector<std::shared_ptr<void>> pins_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad
