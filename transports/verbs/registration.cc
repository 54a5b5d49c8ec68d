#include "transports/verbs/registration.h"

#include <cerrno>

#include "common/status.h"

namespace rdmad::verbs {

absl::StatusOr<MemoryRegion> RegisterRange(const std::shared_ptr<const Device>& device,
                                           const Slice& range, std::optional<GpuDirect> method) {
  const Library& library = *device->library;
  int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
  if (device->is_iwarp()) access |= IBV_ACCESS_REMOTE_WRITE;  // There, a read's answer is a write.
  if (device->relaxes_ordering()) access |= IBV_ACCESS_RELAXED_ORDERING;

  const auto address = reinterpret_cast<uintptr_t>(range.data());
  ibv_mr* region = nullptr;
  if (method == GpuDirect::kDmaBuf) {
    if (library.reg_dmabuf_mr == nullptr) return Unavailable("libibverbs is too old for it");
    RDMAD_ASSIGN_OR_RETURN(const int dma_buf, range.segment->gpu_memory().DmaBuf());
    region = library.reg_dmabuf_mr(device->domain.get(), range.offset_bytes, range.size_bytes,
                                   address, dma_buf, access);
    if (region == nullptr) return RegistrationError(errno, "ibv_reg_dmabuf_mr");
  } else {
    region = library.reg_mr(device->domain.get(), range.data(), range.size_bytes, access);
    if (region == nullptr) return RegistrationError(errno, "ibv_reg_mr");
  }
  return MemoryRegion{
      .remote_address = address,
      .remote_key = region->rkey,
      .local_key = region->lkey,
      .handle = {region, [device](ibv_mr* made) { device->library->dereg_mr(made); }}};
}

}  // namespace rdmad::verbs
