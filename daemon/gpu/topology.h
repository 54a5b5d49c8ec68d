#pragma once

#include <cstdint>
#include <memory>
#include <string>

struct hwloc_topology;

namespace rdmad::gpu {

// What lies between two PCIe devices, nearest first.
enum class PciDistance : uint8_t { kSameSwitch, kSameRoot, kSameSocket, kUnknown, kOtherSocket };

const char* Describe(PciDistance distance);  // "same PCIe switch"

// This machine's PCIe tree, as hwloc sees it. Making one blocks. Thread-safe.
class PciTopology {
 public:
  PciTopology();

  // For addresses such as "0000:1a:00.0".
  PciDistance Between(const std::string& first, const std::string& second) const;

 private:
  std::shared_ptr<hwloc_topology> topology_;  // Null if it could not be read.
};

}  // namespace rdmad::gpu
