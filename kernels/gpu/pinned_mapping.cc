#include "kernels/gpu/pinned_mapping.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "common/page_tables.h"
#include "common/status.h"

namespace rdmad {

absl::StatusOr<std::unique_ptr<PinnedMapping>> PinnedMapping::Make(int fd, Access access,
                                                                   GpuContext& context) {
  RDMAD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(fd, access));
  return std::unique_ptr<PinnedMapping>(new PinnedMapping(std::move(mapping), access, context));
}

PinnedMapping::PinnedMapping(Mapping mapping, Access access, GpuContext& context)
    : mapping_(std::move(mapping)),
      access_(access),
      context_(context),
      pins_(CeilDiv(mapping_.size_bytes(), kChunkBytes)) {}

absl::Status PinnedMapping::Pin(uint64_t offset_bytes, uint64_t size_bytes) {
  if (size_bytes == 0) return absl::OkStatus();
  const uint64_t end = CeilDiv(offset_bytes + size_bytes, kChunkBytes);
  for (uint64_t chunk = offset_bytes / kChunkBytes; chunk < end; ++chunk) {
    const MutexLock lock(mutex_);
    if (pins_.at(chunk) != nullptr) continue;
    RDMAD_RETURN_IF_ERROR(failure_);
    absl::StatusOr<std::shared_ptr<void>> pin = PinChunk(chunk);
    if (!pin.ok()) return failure_ = pin.status();
    pins_[chunk] = *std::move(pin);
  }
  return absl::OkStatus();
}

std::vector<uint64_t> PinnedMapping::ListPinned() const {
  const MutexLock lock(mutex_);
  std::vector<uint64_t> offsets;
  for (size_t chunk = 0; chunk < pins_.size(); ++chunk) {
    if (pins_[chunk] != nullptr) offsets.push_back(chunk * kChunkBytes);
  }
  return offsets;
}

absl::StatusOr<std::shared_ptr<void>> PinnedMapping::PinChunk(uint64_t chunk) const {
  const uint64_t start = chunk * kChunkBytes;
  const std::span bytes(mapping_.data() + start,
                        std::min(kChunkBytes, mapping_.size_bytes() - start));
  const auto pin_for = [&](Access access) {
    // Fault the pages in first. The driver would block the process's other CUDA calls while it did
    // so.
    FillPageTables(bytes, access, [] { return true; });
    return context_.Pin(bytes, access);
  };
  if (access_ == Access::kReadWrite || context_.info().pins_read_only) return pin_for(access_);

  // Make the pages writable only while the driver pins them (FROZEN).
  if (mprotect(bytes.data(), bytes.size(), PROT_READ | PROT_WRITE) != 0) {
    return ErrnoError(errno, "making a segment writable, for a GPU that pins nothing else");
  }
  absl::StatusOr<std::shared_ptr<void>> pin = pin_for(Access::kReadWrite);
  if (mprotect(bytes.data(), bytes.size(), PROT_READ) != 0) return ErrnoError(errno, "mprotect");
  return pin;
}

}  // namespace rdmad
