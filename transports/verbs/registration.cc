#include "transports/verbs/registration.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "common/status.h"
#include "common/units.h"

namespace rdmad::verbs {

absl::StatusOr<std::shared_ptr<Registration>> Registration::Make(
    std::shared_ptr<const Device> device, PinLedger::Account& account, const Segment& segment,
    std::optional<GpuDirect> method) {
  auto made = std::make_shared<Registration>();
  made->device_ = std::move(device);
  const Device& nic = *made->device_;
  made->region_bytes_ = std::max(nic.limits.max_mr_size / kPageBytes, uint64_t{1}) * kPageBytes;
  const uint64_t size = segment.size_bytes();
  RDMAD_ASSIGN_OR_RETURN(made->booking_, account.Book(CeilDiv(size, made->region_bytes_), segment));
  int dma_buf = -1;
  if (method == GpuDirect::kDmaBuf) {
    if (nic.library->reg_dmabuf_mr == nullptr) return Unavailable("libibverbs is too old for it");
    RDMAD_ASSIGN_OR_RETURN(dma_buf, segment.gpu_memory().DmaBuf());
  }

  int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
  if (nic.is_iwarp()) access |= IBV_ACCESS_REMOTE_WRITE;  // There, a read's answer is a write.
  for (uint64_t offset = 0; offset < size;) {
    const uint64_t length = std::min(made->region_bytes_, size - offset);
    std::byte* start = segment.data() + offset;
    ibv_mr* region = dma_buf >= 0 ? nic.library->reg_dmabuf_mr(nic.domain.get(), offset, length,
                                                               reinterpret_cast<uintptr_t>(start),
                                                               dma_buf, access)
                                  : nic.library->reg_mr(nic.domain.get(), start, length, access);
    if (region == nullptr) {
      return account.Explain(errno, dma_buf >= 0 ? "ibv_reg_dmabuf_mr" : "ibv_reg_mr", segment);
    }
    made->regions_.emplace_back(region, nic.library->dereg_mr);
    offset += length;
  }
  return made;
}

Registration::LocalKey Registration::LocalKeyAt(uint64_t offset_bytes) const {
  return {regions_.at(offset_bytes / region_bytes_)->lkey,
          region_bytes_ - (offset_bytes % region_bytes_)};
}

RemoteSlice Registration::Advertise(const Slice& slice) const {
  RemoteSlice remote = {.address = reinterpret_cast<uintptr_t>(slice.data())};
  if (slice.size_bytes == 0) return remote;
  const uint64_t first = slice.offset_bytes / region_bytes_;
  const uint64_t last = (slice.offset_bytes + slice.size_bytes - 1) / region_bytes_;
  remote.key = regions_.at(first)->rkey;
  for (uint64_t i = first + 1; i <= last; ++i) {
    remote.boundaries.push_back({(i * region_bytes_) - slice.offset_bytes, regions_.at(i)->rkey});
  }
  return remote;
}

}  // namespace rdmad::verbs
