#include "transports/discovery/inventory.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace rdmad {
namespace {

std::string NodePath(const SysfsDevice& device) { return "/dev/infiniband/" + device.uverbs; }

absl::Status CheckDeviceNode(const SysfsDevice& device) {
  if (device.uverbs.empty()) {
    return Diagnose(Problem::kUverbsMissing,
                    Unavailable("sysfs lists it, but not under class/infiniband_verbs"));
  }
  const std::string path = NodePath(device);
  if (access(path.c_str(), R_OK | W_OK) == 0) return absl::OkStatus();
  const int error = errno;
  return Diagnose(error == ENOENT ? Problem::kDeviceNodeMissing : Problem::kDeviceNodeDenied,
                  ErrnoError(error, "sysfs lists it, but " + path));
}

// Describes a device that sysfs does not list, from what libibverbs reports.
SysfsDevice StandInFor(const verbs::Library& library, ibv_device* listed) {
  const verbs::Handle<ibv_context> context(library.open_device(listed), library.close_device);
  ibv_device_attr limits = {.phys_port_cnt = 1};
  if (context != nullptr) library.query_device(context.get(), &limits);
  SysfsDevice device = {.name = listed->name};
  constexpr uint32_t kAmazon = 0x1D0F;  // Unlike most devices, EFA reports its PCI vendor here.
  if (limits.vendor_id == kAmazon) device.pci_vendor = kAmazon;
  for (int port = 1; port <= limits.phys_port_cnt; ++port) device.ports.push_back({port});
  return device;
}

void AddFamilyFindings(const NicFamily& family, const SysfsDevice& device, PortInfo& info) {
  if (family.is_software) {
    info.findings.push_back(
        {Problem::kSoftwareDevice, "it is a software device, such as Soft-RoCE"});
  } else if (family.lacks_dma_buf) {
    info.findings.push_back(
        {Problem::kNoDmaBuf, absl::StrCat(family.name,
                                          " has neither dma-buf nor the mlx5 extensions "
                                          "for GPU-initiated networking")});
  } else if (!family.is_known && device.pci_vendor != 0) {
    info.findings.push_back(
        {Problem::kUnknownVendor, absl::StrFormat("driver %s, of PCI vendor %04x, is new to rdmad",
                                                  device.driver, device.pci_vendor)});
  }
}

}  // namespace

struct Inventory::Sighting {
  SysfsDevice device;
  bool in_sysfs = false;
  std::optional<ibv_transport_type> listed_as;
  absl::Status obstacle;
};

Inventory::Inventory(DeviceFilter filter) : filter_(std::move(filter)) {
  if (!library_.ok() || ListSysfsDevices().empty()) return;
  listing_.emplace([this] { (*library_)->get_device_list(nullptr); });
}

std::vector<RdmaPort> Inventory::List() {
  std::vector<RdmaPort> ports;
  for (const Sighting& sighting : Sight()) {
    for (const SysfsPort& port : sighting.device.ports) ports.push_back(Describe(sighting, port));
  }
  return ports;
}

absl::StatusOr<RdmaPort> Inventory::Find(const std::string& port_name) {
  for (RdmaPort& port : List()) {
    if (port.info.name != port_name) continue;
    RDMAD_RETURN_IF_ERROR(port.obstacle);
    return std::move(port);
  }
  return Diagnose(Problem::kNoRdmaDevice, Unavailable("the device is no longer there"));
}

absl::StatusOr<RegionLimits> Inventory::FindRegionLimits(const RdmaPort& port) const {
  RDMAD_ASSIGN_OR_RETURN(const auto library, library_);
  RDMAD_ASSIGN_OR_RETURN(const auto context, verbs::OpenContext(*library, port.device));
  ibv_device_attr limits = {};
  if (const int rc = library->query_device(context.get(), &limits); rc != 0) {
    return ErrnoError(rc, "ibv_query_device");
  }
  return RegionLimits::Of(limits.max_mr_size, std::max(limits.max_mr, 0), port.family->caps_pages);
}

size_t Inventory::CountOpenable() {
  return std::max<size_t>(
      1, std::ranges::count_if(List(), [](const RdmaPort& port) { return port.obstacle.ok(); }));
}

std::vector<Inventory::Sighting> Inventory::Sight() {
  if (listing_) listing_->Wait();
  std::vector<Sighting> sightings;
  for (SysfsDevice& device : ListSysfsDevices()) sightings.push_back({std::move(device), true});

  const absl::StatusOr<verbs::DeviceList> list =
      library_.ok() ? verbs::DeviceList::Get(**library_) : library_.status();
  for (ibv_device* listed : list.ok() ? list->devices() : std::span<ibv_device* const>()) {
    auto found = std::ranges::find(sightings, std::string(listed->name),
                                   [](const Sighting& known) { return known.device.name; });
    if (found == sightings.end()) found = sightings.insert(found, {StandInFor(**library_, listed)});
    found->listed_as = listed->transport_type;
  }

  for (Sighting& sighting : sightings) {
    if (sighting.in_sysfs) sighting.obstacle = CheckDeviceNode(sighting.device);
    sighting.obstacle.Update(list.status());
    if (sighting.obstacle.ok() && !sighting.listed_as) {
      sighting.obstacle = ExplainAbsence(sighting.device);
    }
  }
  return sightings;
}

absl::Status Inventory::ExplainAbsence(const SysfsDevice& device) {
  const std::string warnings = listing_ ? listing_->Wait().errors : "";
  for (const absl::string_view line : absl::StrSplit(warnings, '\n')) {
    const absl::string_view last_word = line.substr(line.find_last_of(" /") + 1);
    if (absl::StrContains(line, "kernel ABI") && last_word == device.name) {
      return Diagnose(Problem::kProviderAbiMismatch, Unavailable("%s", line));
    }
  }
  return Diagnose(Problem::kProviderMissing,
                  Unavailable("sysfs lists it and %s exists, but libibverbs has no userspace "
                              "device-specific driver for it (kernel ABI %s)",
                              NodePath(device), device.abi_version));
}

RdmaPort Inventory::Describe(const Sighting& sighting, const SysfsPort& port) {
  const SysfsDevice& device = sighting.device;
  const NicFamily& family = Classify(device);
  const ibv_transport_type transport = sighting.listed_as.value_or(IBV_TRANSPORT_IB);
  RdmaPort described = {.device = device.name,
                        .number = port.number,
                        .family = &family,
                        .has_rc_queue_pairs = !family.is_efa && (transport == IBV_TRANSPORT_IB ||
                                                                 transport == IBV_TRANSPORT_IWARP)};

  PortInfo& info = described.info;
  info.name = absl::StrCat(device.name, ":", port.number);
  info.rdma = true;
  info.rated_gbps = family.reports_true_speed ? port.rated_gbps : 0;
  info.numa_node = device.numa_node;
  info.pci_address = device.pci_address;
  info.facts = {{"family", family.name},
                {"driver", device.driver},
                {"firmware", device.firmware},
                {"pci_address", device.pci_address},
                {"node_type", device.node_type},
                {"link_layer", port.link_layer},
                {"in_sysfs", sighting.in_sysfs ? "yes" : "no"},
                {"in_verbs_list", sighting.listed_as ? "yes" : "no"}};
  if (sighting.in_sysfs) {
    info.facts["device_node"] = CheckDeviceNode(device).ok() ? NodePath(device) : "no";
  } else {
    info.findings.push_back({Problem::kSysfsMissing, "libibverbs lists it, but sysfs does not"});
  }
  if (device.pci_device != 0) {
    info.facts["pci_id"] = absl::StrFormat("%04x:%04x", device.pci_vendor, device.pci_device);
  }
  if (device.numa_node >= 0) info.facts["numa_node"] = absl::StrCat(device.numa_node);
  std::erase_if(info.facts, [](const auto& fact) { return fact.second.empty(); });
  AddFamilyFindings(family, device, info);

  described.obstacle = filter_.Check(info.name);
  described.obstacle.Update(sighting.obstacle);
  return described;
}

}  // namespace rdmad
