#include "transports/discovery/family.h"

#include <array>

#include "absl/strings/match.h"

namespace rdmad {
namespace {

struct Rule {
  const char* driver_prefix;
  uint32_t pci_vendor;
  NicFamily family;
};

constexpr auto kRules = std::to_array<Rule>({
    {"mlx", 0x15B3, {.name = "NVIDIA ConnectX"}},
    {"efa", 0x1D0F, {.name = "AWS EFA", .is_efa = true, .caps_pages = true}},
    {"erdma",
     0x1DED,
     {.name = "Alibaba eRDMA",
      .reports_true_speed = false,
      .lacks_dma_buf = true,
      .caps_pages = true}},
    {"bnxt", 0x14E4, {.name = "Broadcom bnxt_re"}},
    {"irdma", 0x8086, {.name = "Intel irdma"}},
});

constexpr NicFamily kSoftware = {
    .name = "software", .is_software = true, .reports_true_speed = false};
constexpr NicFamily kUnknown = {.name = "unknown", .is_known = false};

}  // namespace

const NicFamily& Classify(const SysfsDevice& device) {
  for (const Rule& rule : kRules) {
    if (absl::StartsWith(device.driver, rule.driver_prefix) || device.pci_vendor == rule.pci_vendor)
      return rule.family;
  }
  const bool on_no_bus = device.driver.empty() && device.pci_vendor == 0;
  return on_no_bus && !device.node_type.empty() ? kSoftware : kUnknown;
}

}  // namespace rdmad
