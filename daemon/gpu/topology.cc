#include "daemon/gpu/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <pugixml.hpp>

#include "absl/strings/ascii.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/log.h"

namespace rdmad::gpu {
namespace {

constexpr uint16_t kNvidia = 0x10DE;
constexpr uint16_t kDisplayClass = 0x03;

// Where NCCL looks if NCCL_TOPO_FILE is not set.
constexpr const char* kUsualNcclFile = "/var/run/nvidia-topologyd/virtualTopology.xml";

template <typename Attributes>
std::string AddressOf(const Attributes& pci) {
  return absl::StrFormat("%04x:%02x:%02x.%x", pci.domain, pci.bus, pci.dev, pci.func);
}

PciTopology::Place PlaceOf(hwloc_obj_t device) {
  PciTopology::Place place;
  for (hwloc_obj_t above = device->parent; above != nullptr; above = above->parent) {
    if (above->type == HWLOC_OBJ_PACKAGE) place.socket = static_cast<int>(above->logical_index);
    if (above->type != HWLOC_OBJ_BRIDGE) continue;
    if (above->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST) {
      place.root = static_cast<int>(above->logical_index);
    } else {
      place.bridges.insert(place.bridges.begin(), AddressOf(above->attr->bridge.upstream.pci));
    }
  }
  return place;
}

PciTopology ReadWithHwloc() {
  hwloc_topology_t tree = nullptr;
  if (hwloc_topology_init(&tree) != 0) return {};
  const std::shared_ptr<hwloc_topology> owner(tree, hwloc_topology_destroy);
  hwloc_topology_set_io_types_filter(tree, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  // Discovering OS devices would make hwloc's plugins open every GPU.
  hwloc_topology_set_type_filter(tree, HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_flags(
      tree, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(tree) != 0) return {};

  PciTopology topology;
  for (hwloc_obj_t device = nullptr; (device = hwloc_get_next_pcidev(tree, device)) != nullptr;) {
    const auto& pci = device->attr->pcidev;
    topology.devices[AddressOf(pci)] = PlaceOf(device);
    if (pci.vendor_id == kNvidia && pci.class_id >> 8U == kDisplayClass) {
      topology.gpus.push_back(AddressOf(pci));
    }
  }
  return topology;
}

}  // namespace

const char* Describe(PciDistance distance) {
  constexpr auto kNames = std::to_array(
      {"same PCIe switch", "same PCIe root", "same socket", "unknown", "other socket"});
  return kNames.at(static_cast<size_t>(distance));
}

PciTopology PciTopology::Read(std::string nccl_file) {
  PciTopology topology = ReadWithHwloc();
  std::error_code ignored;
  if (nccl_file.empty() && std::filesystem::exists(kUsualNcclFile, ignored))
    nccl_file = kUsualNcclFile;
  if (nccl_file.empty()) return topology;
  if (const absl::Status added = topology.AddSwitchesFrom(nccl_file); !added.ok()) {
    LogWarning("%s. GPUs may be given the wrong NICs; correct NCCL_TOPO_FILE", added.message());
  }
  return topology;
}

// A device that the file omits is still placed, if hwloc shows it under a bridge that the file
// names.
absl::Status PciTopology::AddSwitchesFrom(const std::string& nccl_file) {
  pugi::xml_document document;
  if (const pugi::xml_parse_result read = document.load_file(nccl_file.c_str()); !read) {
    return InvalidArgument("cannot read %s: %s", Quote(nccl_file), read.description());
  }
  const auto address_of = [](const pugi::xpath_node& pci) {
    return absl::AsciiStrToLower(pci.node().attribute("busid").value());
  };
  std::map<std::string, std::string> switch_of;
  for (const pugi::xpath_node& outermost : document.select_nodes("/system/cpu/pci")) {
    for (const pugi::xpath_node& member :
         outermost.node().select_nodes("descendant-or-self::pci")) {
      switch_of[address_of(member)] = address_of(outermost);
    }
  }

  bool names_some = false;
  for (auto& [address, place] : devices) {
    auto named = switch_of.find(address);
    for (size_t i = 0; named == switch_of.end() && i < place.bridges.size(); ++i) {
      named = switch_of.find(place.bridges[i]);
    }
    if (named == switch_of.end()) continue;
    place.bridges = {named->second};
    names_some = true;
  }
  if (names_some) return absl::OkStatus();
  return InvalidArgument("%s names none of this machine's devices", Quote(nccl_file));
}

PciDistance PciTopology::Between(const std::string& first, const std::string& second) const {
  if (!devices.contains(first) || !devices.contains(second)) return PciDistance::kUnknown;
  const Place& a = devices.at(first);
  const Place& b = devices.at(second);
  if (!a.bridges.empty() && !b.bridges.empty() && a.bridges.front() == b.bridges.front()) {
    return PciDistance::kSameSwitch;
  }
  if (a.root >= 0 && a.root == b.root) return PciDistance::kSameRoot;
  if (a.socket < 0 || b.socket < 0) return PciDistance::kUnknown;
  return a.socket == b.socket ? PciDistance::kSameSocket : PciDistance::kOtherSocket;
}

}  // namespace rdmad::gpu
