#include "daemon/gpu/topology.h"

#include <hwloc.h>

#include <array>

namespace rdmad::gpu {
namespace {

bool IsUnder(hwloc_obj_t object, hwloc_obj_t ancestor) {
  while (object != nullptr && object != ancestor) object = object->parent;
  return object != nullptr;
}

hwloc_obj_t SocketOf(hwloc_obj_t object) {
  while (object != nullptr && object->type != HWLOC_OBJ_PACKAGE) object = object->parent;
  return object;
}

}  // namespace

const char* Describe(PciDistance distance) {
  constexpr auto kNames = std::to_array(
      {"same PCIe switch", "same PCIe root", "same socket", "unknown", "other socket"});
  return kNames.at(static_cast<size_t>(distance));
}

PciTopology::PciTopology() {
  hwloc_topology_t made = nullptr;
  if (hwloc_topology_init(&made) != 0) return;
  topology_.reset(made, hwloc_topology_destroy);
  hwloc_topology_set_io_types_filter(made, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  // Looking for these would have hwloc's plugins open every GPU.
  hwloc_topology_set_type_filter(made, HWLOC_OBJ_OS_DEVICE, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_flags(
      made, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(made) != 0) topology_.reset();
}

PciDistance PciTopology::Between(const std::string& first, const std::string& second) const {
  if (topology_ == nullptr) return PciDistance::kUnknown;
  hwloc_obj_t a = hwloc_get_pcidev_by_busidstring(topology_.get(), first.c_str());
  hwloc_obj_t b = hwloc_get_pcidev_by_busidstring(topology_.get(), second.c_str());
  if (a == nullptr || b == nullptr) return PciDistance::kUnknown;

  hwloc_obj_t shared = a;
  while (!IsUnder(b, shared)) shared = shared->parent;
  if (shared->type == HWLOC_OBJ_BRIDGE) {
    const bool is_root = shared->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_HOST;
    return is_root ? PciDistance::kSameRoot : PciDistance::kSameSwitch;
  }
  if (SocketOf(a) == nullptr || SocketOf(b) == nullptr) return PciDistance::kUnknown;
  return SocketOf(a) == SocketOf(b) ? PciDistance::kSameSocket : PciDistance::kOtherSocket;
}

}  // namespace rdmad::gpu
