#include "transports/verbs/domain.h"

#include <cerrno>

#include "common/status.h"

namespace rdmad::verbs {

absl::StatusOr<MemoryRegion> Domain::Register(const std::shared_ptr<const Domain>& domain,
                                              const Slice& range, std::optional<GpuDirect> method) {
  const Library& library = *domain->library;
  const auto address = reinterpret_cast<uintptr_t>(range.data());
  ibv_mr* region = nullptr;
  if (method == GpuDirect::kDmaBuf) {
    if (library.reg_dmabuf_mr == nullptr) return Unavailable("libibverbs is too old for it");
    RDMAD_ASSIGN_OR_RETURN(const int dma_buf, range.segment->gpu_memory().DmaBuf());
    region = library.reg_dmabuf_mr(domain->pd.get(), range.offset_bytes, range.size_bytes, address,
                                   dma_buf, domain->access);
    if (region == nullptr) return RegistrationError(errno, "ibv_reg_dmabuf_mr");
  } else {
    region = library.reg_mr(domain->pd.get(), range.data(), range.size_bytes, domain->access);
    if (region == nullptr) return RegistrationError(errno, "ibv_reg_mr");
  }
  return MemoryRegion{
      .remote_address = address,
      .remote_key = region->rkey,
      .local_key = region->lkey,
      .handle = {region, [domain](ibv_mr* made) { domain->library->dereg_mr(made); }}};
}

}  // namespace rdmad::verbs
