#pragma once

#include <memory>
#include <optional>

#include "transports/discovery/verbs_library.h"
#include "transports/region_cache.h"
#include "transports/verbs/cm_library.h"

namespace rdmad::verbs {

// A protection domain, and the open device under it. It depends on neither a link nor an address,
// so it outlasts a flap, and so does the memory that is registered in it.
struct Domain {
  // Makes one memory region. `method` is for a range on a GPU. Blocks.
  static absl::StatusOr<MemoryRegion> Register(const std::shared_ptr<const Domain>& domain,
                                               const Slice& range, std::optional<GpuDirect> method);

  std::shared_ptr<const Library> library;
  std::shared_ptr<ibv_context> context;

  // librdmacm has a context of its own. For a port that connects through it, `pd` is made there,
  // and this bound identifier keeps that context open.
  std::unique_ptr<CmId> anchor;

  Handle<ibv_pd> pd = {nullptr, nullptr};
  int access = 0;  // Of every region.
};

}  // namespace rdmad::verbs
