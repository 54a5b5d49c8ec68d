#include "daemon/engine/rail_setup.h"

#include <algorithm>
#include <map>

#include "daemon/gpu/gpus.h"
#include "daemon/gpu/movement.h"

namespace rdmad::engine {
namespace {

RailSetup SetUpForHost(const Ports& ports, const SegmentRef& segment) {
  RailSetup setup;
  const int home = ports.size() > 1 ? segment->FindNumaNode() : -1;
  for (const std::shared_ptr<Port>& port : ports) {
    const int node = port->info().numa_node;
    setup.ways.push_back({.is_far = node >= 0 && home >= 0 && node != home});
  }
  return setup;
}

RailSetup SetUpForGpu(gpu::Gpus& gpus, const Ports& ports, const SegmentRef& segment) {
  std::map<gpu::PciDistance, std::vector<size_t>> by_distance;
  for (size_t i = 0; i < ports.size(); ++i) {
    const std::string& address = segment->gpu()->info().pci_address;
    by_distance[gpus.proximity().Distance(address, ports[i]->info())].push_back(i);
  }

  RailSetup setup = {std::vector<RailSetup::Way>(ports.size(), {.chosen = false})};
  for (const auto& [distance, tier] : by_distance) {
    for (const size_t i : tier) {
      const absl::Status reached = gpus.ladder().Reach(ports[i], segment);
      setup.ways[i].chosen = reached.ok();
      if (!reached.ok() && ports[i]->info().rdma)
        NoteReason(setup.host_staging, Finding::Of(reached));
    }
    if (std::ranges::any_of(setup.ways, &RailSetup::Way::chosen)) return {std::move(setup.ways)};
  }
  for (const size_t i : by_distance.begin()->second) setup.ways[i].chosen = true;
  setup.lands = true;
  return setup;
}

}  // namespace

RailSetup SetUpRails(gpu::Gpus& gpus, const Ports& ports, const RailNeeds& needs) {
  const auto& [home, on_gpu, gpu_bytes] = needs.extents;
  if (on_gpu == nullptr) return SetUpForHost(ports, home);
  RailSetup setup = SetUpForGpu(gpus, ports, on_gpu);
  // A GPU kernel reads each delta from the home, so the GPU must be able to reach the home.
  setup.takes_deltas =
      needs.has_deltas && gpu::AddressFor(gpus, *on_gpu->gpu(), {home, 0, gpu_bytes}) != nullptr;
  return setup;
}

}  // namespace rdmad::engine
