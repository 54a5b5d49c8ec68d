#include "client/rdmactl/gpu_output.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/rdmactl/terminal.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::ctl {
namespace {

using Gpu = v1::TestGpusResponse::Gpu;
using GpuPath = v1::TestGpusResponse::Path;
using Rows = std::vector<std::vector<std::string>>;

// A node can have hundreds of pairs, so ports that are alike share a row.
void AddPathRows(const Gpu& gpu, Rows& rows) {
  std::vector<std::pair<const GpuPath*, std::vector<std::string>>> kinds;
  for (const GpuPath& path : gpu.paths()) {
    auto kind = std::ranges::find_if(kinds, [&](const auto& known) {
      return known.first->distance() == path.distance() && known.first->rung() == path.rung();
    });
    if (kind == kinds.end()) kind = kinds.insert(kind, {&path, {}});
    kind->second.push_back(path.port());
  }
  for (const auto& [path, ports] : kinds) {
    rows.push_back({gpu.pci_address(), ListSome(ports), path->distance(), path->rung()});
  }
}

}  // namespace

Json AsJson(const v1::TestGpusResponse& response) {
  Json gpus = Json::array();
  for (const Gpu& gpu : response.gpus()) {
    Json paths = Json::array();
    for (const GpuPath& path : gpu.paths()) {
      paths.push_back({{"port", path.port()},
                       {"distance", path.distance()},
                       {"rung", path.rung()},
                       {"findings", AsJson(path.findings())}});
    }
    gpus.push_back({{"uuid", gpu.uuid()},
                    {"name", gpu.name()},
                    {"pci_address", gpu.pci_address()},
                    {"capability", gpu.capability()},
                    {"budget_bytes", gpu.budget_bytes()},
                    {"pins_read_only", gpu.pins_read_only()},
                    {"dma_buf", gpu.dma_buf()},
                    {"usable", gpu.usable()},
                    {"findings", AsJson(gpu.findings())},
                    {"paths", paths}});
  }
  return {{"driver", response.driver()},
          {"no_driver", response.no_driver()},
          {"peermem", response.peermem()},
          {"gpus", gpus}};
}

std::string FormatGpus(const v1::TestGpusResponse& response, FindingList& findings) {
  if (response.driver().empty())
    return absl::StrCat("\nNo GPU: ", Printable(response.no_driver()), "\n");
  Rows gpus = {{"GPU", "NAME", "USABLE", "BUDGET", "DMA-BUF", "PINS", "UUID"}};
  Rows paths = {{"GPU", "PORTS", "DISTANCE", "RUNG"}};
  for (const Gpu& gpu : response.gpus()) {
    gpus.push_back({gpu.pci_address(), gpu.name(), gpu.usable() ? "yes" : "no",
                    FormatBytes(gpu.budget_bytes()), gpu.dma_buf() ? "yes" : "no",
                    gpu.pins_read_only() ? "any memory" : "not read-only", gpu.uuid()});
    AddPathRows(gpu, paths);
    findings.Add(gpu.pci_address(), gpu.findings());
    for (const GpuPath& path : gpu.paths()) {
      findings.Add(absl::StrCat(gpu.pci_address(), " with ", path.port()), path.findings());
    }
  }
  return absl::StrCat(
      "\nThe driver is for ", Printable(response.driver()),
      ". Peer-memory module: ", response.peermem().empty() ? "none" : Printable(response.peermem()),
      ".\n\n", FormatTable(gpus), paths.size() > 1 ? "\n" + FormatTable(paths) : "");
}

}  // namespace rdmad::ctl
