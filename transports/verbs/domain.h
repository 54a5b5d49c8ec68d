#pragma once

#include <memory>
#include <optional>

#include "transports/discovery/verbs_library.h"
#include "transports/region_cache.h"
#include "transports/verbs/cm_library.h"

namespace rdmad::verbs {

// A protection domain, and the open device under it. It depends on no link or address, so it
// survives a link flap, and so do its memory registrations.
struct Domain {
  // Registers one memory region. `method` is set for a range on a GPU. Blocks.
  static absl::StatusOr<MemoryRegion> Register(const std::shared_ptr<const Domain>& domain,
                                               const Slice& range, std::optional<GpuDirect> method);

  std::shared_ptr<const Library> library;
  std::shared_ptr<ibv_context> context;

  // librdmacm opens its own device context. For a port that connects through rdma_cm, `pd` is
  // allocated there, and this bound identifier keeps that context open.
  std::unique_ptr<CmId> anchor;

  Handle<ibv_pd> pd = {nullptr, nullptr};
  int access = 0;  // The access flags of every region.
};

}  // namespace rdmad::verbs
