#include "daemon/engine/rail_setup.h"

#include <algorithm>
#include <map>

namespace rdmad::engine {
namespace {

RailSetup SetUpForHost(const std::vector<fabric::RailUse>& rails, const SegmentRef& segment) {
  RailSetup setup;
  for (const fabric::RailUse& use : rails)
    setup.ways.push_back({use.rail->port->Register(segment)});
  const int home = rails.size() > 1 ? segment->FindNumaNode() : -1;
  for (size_t i = 0; i < rails.size(); ++i) {
    const int node = rails[i].rail->port->info().numa_node;
    setup.ways[i].is_far = node >= 0 && home >= 0 && node != home;
  }
  return setup;
}

RailSetup SetUpForGpu(gpu::GpuLadder& ladder, const std::vector<fabric::RailUse>& rails,
                      const SegmentRef& segment, const SegmentRef& landing) {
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
    setup.ways[i] = {.registered = rails[i].rail->port->Register(landing), .lands = true};
  }
  return setup;
}

}  // namespace

RailSetup SetUpRails(gpu::Gpus& gpus, const std::vector<fabric::RailUse>& rails,
                     const SegmentRef& segment, const SegmentRef& landing) {
  return segment->gpu() == nullptr || rails.empty()
             ? SetUpForHost(rails, segment)
             : SetUpForGpu(gpus.ladder(), rails, segment, landing);
}

}  // namespace rdmad::engine
