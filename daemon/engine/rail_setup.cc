#include "daemon/engine/rail_setup.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "daemon/gpu/movement.h"

namespace rdmad::engine {
namespace {

RailSetup SetUpForHost(const std::vector<fabric::RailUse>& rails, const SegmentRef& segment) {
  RailSetup setup;
  for (const fabric::RailUse& use : rails)
    setup.ways.push_back({use.rail->port->Register(Slice::Of(segment)).status()});
  const int home = rails.size() > 1 ? segment->FindNumaNode() : -1;
  for (size_t i = 0; i < rails.size(); ++i) {
    const int node = rails[i].rail->port->info().numa_node;
    setup.ways[i].is_far = node >= 0 && home >= 0 && node != home;
  }
  return setup;
}

RailSetup SetUpForGpu(gpu::GpuLadder& ladder, const std::vector<fabric::RailUse>& rails,
                      const SegmentRef& segment) {
  std::map<gpu::PciDistance, std::vector<size_t>> by_distance;
  for (size_t i = 0; i < rails.size(); ++i) {
    const PortInfo& port = rails[i].rail->port->info();
    by_distance[port.rdma ? ladder.Distance(segment->gpu()->info(), port)
                          : gpu::PciDistance::kUnknown]
        .push_back(i);
  }

  RailSetup setup = {std::vector<RailSetup::Way>(rails.size(), {.chosen = false})};
  for (const auto& [distance, tier] : by_distance) {
    for (const size_t i : tier) {
      const std::shared_ptr<Port>& port = rails[i].rail->port;
      const absl::Status reached = ladder.Reach(port, segment);
      setup.ways[i].chosen = reached.ok();
      if (!reached.ok() && port->info().rdma && !setup.host_staging) {
        setup.host_staging = Finding::Of(reached);
      }
    }
    if (std::ranges::any_of(setup.ways, &RailSetup::Way::chosen)) return {std::move(setup.ways)};
  }
  for (const size_t i : by_distance.begin()->second) {
    setup.ways[i] = {.lands = true};
  }
  return setup;
}

}  // namespace

absl::StatusOr<RailSetup> SetUpRails(gpu::Gpus& gpus, const std::vector<fabric::RailUse>& rails,
                                     const RailNeeds& needs) {
  const auto& [home, on_gpu, gpu_bytes] = needs.extents;
  const bool is_for_gpu = on_gpu != nullptr && !rails.empty();
  RailSetup setup = is_for_gpu ? SetUpForGpu(gpus.ladder(), rails, on_gpu) : RailSetup();
  const bool lands = std::ranges::any_of(setup.ways, &RailSetup::Way::lands);
  setup.takes_deltas = needs.has_deltas;
  if (is_for_gpu && !lands && !needs.spills && !needs.has_deltas) return setup;

  // Before a NIC takes the pages one by one.
  if (home->prefers_huge_pages()) RDMAD_RETURN_IF_ERROR(home->Populate());
  if (!is_for_gpu) return SetUpForHost(rails, home);
  for (size_t i = 0; i < rails.size(); ++i) {
    if (setup.ways[i].chosen)
      setup.ways[i].registered = rails[i].rail->port->Register(Slice::Of(home)).status();
  }
  // A kernel reads each delta where it lands.
  setup.takes_deltas =
      needs.has_deltas && gpu::AddressFor(gpus, *on_gpu->gpu(), {home, 0, gpu_bytes}) != nullptr;
  return setup;
}

}  // namespace rdmad::engine
