#include "daemon/serve/exposure.h"

namespace rdmad::serve {

RailReach FindReach(gpu::Gpus& gpus, const Ports& ports, const SegmentRef& segment) {
  if (segment->gpu() == nullptr) return {engine::kAllRails};
  RailReach reach;
  for (size_t rail = 0; rail < ports.size(); ++rail) {
    const absl::Status reached = gpus.ladder().Reach(ports[rail], segment);
    if (reached.ok()) {
      reach.rails |= engine::Only(rail);
    } else if (ports[rail]->info().rdma && !reach.host_staging) {
      reach.host_staging = Finding::Of(reached);
    }
  }
  if (reach.rails != 0) reach.host_staging.reset();
  return reach;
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
