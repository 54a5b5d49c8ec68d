#pragma once

// What the kernel says of the node's RDMA devices. It needs no privilege and no library. As in
// libibverbs, SYSFS_PATH stands in for /sys.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rdmad {

struct SysfsPort {
  int number = 0;
  std::string link_layer;  // "InfiniBand", "Ethernet" or "Unknown".
  double rated_gbps = 0;
};

struct SysfsDevice {
  std::string name;
  std::string driver;       // Empty for a software device.
  uint32_t pci_vendor = 0;  // Not the same as the vendor ID that verbs reports.
  uint32_t pci_device = 0;
  std::string pci_address;  // "0000:1a:00.0"
  std::string node_type;    // "CA", "RNIC" or "unspecified".
  std::string firmware;
  int numa_node = -1;
  std::string uverbs;  // "uverbs3". Empty if the kernel offers it to no program.
  std::string abi_version;
  std::vector<SysfsPort> ports;
};

// In the order in which people count: mlx5_2 comes before mlx5_10.
std::vector<SysfsDevice> ListSysfsDevices();

// One line from under a port's folder, such as "gid_attrs/types/3". Empty if it cannot be read.
std::string ReadPortAttribute(const std::string& device, int port, const std::string& attribute);

struct Bond {
  struct Member {
    std::string name;
    bool up = false;
    double gbps = 0;  // Zero if it is unknown.
  };

  std::string name;
  std::vector<Member> members;
  bool one_at_a_time = false;  // The others only stand by.
};

// The bond that a network interface is, or is stacked on as a VLAN or a macvlan. The kernel hides
// one that is in another network namespace.
std::optional<Bond> FindBond(const std::string& interface);

// The kernel module that lets NICs reach GPU memory by address. Empty if none is loaded.
std::string FindPeermemModule();

bool NaturallyBefore(const std::string& a, const std::string& b);

}  // namespace rdmad
