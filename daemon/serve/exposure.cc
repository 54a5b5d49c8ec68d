#include "daemon/serve/exposure.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/gpu/movement.h"

namespace rdmad::serve {

namespace {

RailReach ReachPackSpace(gpu::Gpus& gpus, const Ports& ports, const Gpu& gpu) {
  const absl::StatusOr<SegmentRef> space = gpus.PackSpace(gpu);
  if (!space.ok()) return {.host_staging = ExplainGpuRefusal(space.status())};
  return FindReach(gpus, ports, *space);
}

}  // namespace

RailReach FindReach(gpu::Gpus& gpus, const Ports& ports, const SegmentRef& segment) {
  RailReach reach;
  for (size_t rail = 0; rail < ports.size(); ++rail) {
    const absl::Status reached = gpus.ladder().Reach(ports[rail], segment);
    if (reached.ok()) {
      reach.rails |= engine::Only(rail);
    } else if (ports[rail]->info().rdma) {
      NoteReason(reach.host_staging, Finding::Of(reached));
    }
  }
  return reach.rails == 0 ? reach : RailReach{segment, reach.rails};
}

// Uses only GPUs that are already open, since a new CUDA context would take memory that some job is
// counting on.
RailReach FindPackSpace(gpu::Gpus& gpus, const Ports& ports, const Gpu& source) {
  const auto is_near_a_port = [&](const Gpu& gpu) {
    return std::ranges::any_of(ports, [&](const std::shared_ptr<Port>& port) {
      return !gpus.proximity().IsFar(gpu.info().pci_address, port->info());
    });
  };
  if (is_near_a_port(source)) return ReachPackSpace(gpus, ports, source);

  for (const std::shared_ptr<Gpu>& neighbour : gpus.ListOpen()) {
    if (!is_near_a_port(*neighbour)) continue;
    RailReach reach = ReachPackSpace(gpus, ports, *neighbour);
    if (reach.rails != 0 && gpu::AddressFor(gpus, source, Slice::Of(reach.segment)) != nullptr) {
      return reach;
    }
  }
  return {.host_staging =
              Finding{Problem::kGpuFar,
                      absl::StrCat(ports.front()->info().name, " is far from ", source.info().uuid,
                                   ", and from every GPU in use that it can write to")}};
}

engine::RailSet FindHomeRails(gpu::Gpus& gpus, const Ports& ports, const memory::Extents& extents) {
  engine::RailSet rails = 0;
  for (size_t rail = 0; extents.on_gpu != nullptr && rail < ports.size(); ++rail) {
    if (gpus.proximity().IsBeside(extents.on_gpu->gpu()->info().pci_address, ports[rail]->info())) {
      rails |= engine::Only(rail);
    }
  }
  return rails == 0 ? engine::kAllRails : rails;
}

RegionRef Expose(const Ports& ports, engine::RailSet rails, Slice slice, bool is_slot,
                 std::optional<Obstacle>& obstacle) {
  auto region = std::make_shared<Region>(Region{.slice = std::move(slice), .is_slot = is_slot});
  for (size_t rail = 0; rail < ports.size(); ++rail) {
    if ((rails & engine::Only(rail)) == 0) continue;
    absl::StatusOr<Grant> grant = ports[rail]->Expose(region->slice);
    if (!grant.ok()) {
      obstacle = {rail, grant.status()};
      return nullptr;
    }
    region->grants.emplace_back(rail, *std::move(grant));
  }
  return region;
}

}  // namespace rdmad::serve
