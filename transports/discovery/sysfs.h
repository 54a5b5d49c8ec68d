#pragma once

// What the kernel reports about the node's RDMA devices. Reading it needs no privilege and no
// library. As in libibverbs, SYSFS_PATH overrides /sys.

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
  std::string uverbs;  // Such as "uverbs3". Empty if the kernel offers no user-space access.
  std::string abi_version;
  std::vector<SysfsPort> ports;
};

// Sorted naturally: mlx5_2 comes before mlx5_10.
std::vector<SysfsDevice> ListSysfsDevices();

// Reads one line of a port's file, such as "gid_attrs/types/3". Empty if it cannot be read.
std::string ReadPortAttribute(const std::string& device, int port, const std::string& attribute);

struct Bond {
  struct Member {
    std::string name;
    bool up = false;
    double gbps = 0;  // Zero if it is unknown.
  };

  std::string name;
  std::vector<Member> members;
  bool one_at_a_time = false;  // An active-backup bond.
};

// Returns the bond that a network interface is, or is stacked on as a VLAN or a macvlan. A bond in
// another network namespace is not visible.
std::optional<Bond> FindBond(const std::string& interface);

// Returns the loaded kernel module that lets NICs reach GPU memory by address, or "" if none.
std::string FindPeermemModule();

bool NaturallyBefore(const std::string& a, const std::string& b);

}  // namespace rdmad
