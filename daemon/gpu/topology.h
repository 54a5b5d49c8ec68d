#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace rdmad::gpu {

// What lies between two PCIe devices, nearest first.
enum class PciDistance : uint8_t { kSameSwitch, kSameRoot, kSameSocket, kUnknown, kOtherSocket };

const char* Describe(PciDistance distance);  // "same PCIe switch"

// A machine's PCIe tree. Devices go by addresses such as "0000:1a:00.0".
struct PciTopology {
  struct Place {
    int socket = -1;
    int root = -1;
    std::vector<std::string> bridges;  // Between the device and its root, outermost first.
  };

  // Reads this machine's topology with hwloc, or returns an empty one if that fails. Then adds the
  // switches from `nccl_file`, or if that is empty, from NCCL's default topology file. Blocks.
  static PciTopology Read(std::string nccl_file);

  // A virtual machine may hide its switches. Its provider then describes them in a file for NCCL.
  absl::Status AddSwitchesFrom(const std::string& nccl_file);

  PciDistance Between(const std::string& first, const std::string& second) const;

  std::map<std::string, Place> devices;
  std::vector<std::string> gpus;
};

}  // namespace rdmad::gpu
