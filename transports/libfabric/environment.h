#pragma once

#include <string>
#include <vector>

#include "transports/finding.h"

namespace rdmad::libfabric {

inline constexpr const char* kDeviceRdmaVariable = "FI_EFA_USE_DEVICE_RDMA";

// Makes this process's environment safe for libfabric: unsets the variables that would make the
// EFA provider abort, and returns a finding for each. Call it while there is only one thread.
std::vector<Finding> VetEnvironment(const std::string& provider);

// libfabric initialises CUDA by itself, and its context holds about 600 MiB of the first GPU for
// ever. Call this in a process that must use no GPU memory, while there is only one thread.
void KeepLibfabricOffGpus();

// Returns the likely reason that libfabric refused a request for FI_HMEM.
std::string ExplainLackOfCuda();

// Sets kDeviceRdmaVariable to 1 unless the user has set it, because 1.17 would otherwise emulate
// reads on p4d and p5. On a device without RDMA read, that value makes every release abort, which
// only a ChildTrial can discover. So the value is kept in memory shared with child processes, and a
// child can reset it with TakeBack. Create this object while there is only one thread.
class DeviceRdmaDefault {
 public:
  DeviceRdmaDefault();

  bool is_in_force() const { return value_ != nullptr; }
  void TakeBack() const { *value_ = '0'; }

 private:
  char* value_ = nullptr;
};

}  // namespace rdmad::libfabric
