#pragma once

#include <string>
#include <vector>

#include "transports/finding.h"

namespace rdmad::libfabric {

inline constexpr const char* kDeviceRdmaVariable = "FI_EFA_USE_DEVICE_RDMA";

// Makes this process's environment safe for libfabric: unsets the variables that would make the
// EFA provider abort, and returns a finding for each. Call it while there is only one thread.
std::vector<Finding> VetEnvironment(const std::string& provider);

// Libfabric starts CUDA by itself, and its context takes about 600 MiB of the first GPU for good.
// Call this, while there is only one thread, in a process that must take none.
void KeepLibfabricOffGpus();

// Why a libfabric that was asked for FI_HMEM may have refused.
std::string ExplainLackOfCuda();

// Sets kDeviceRdmaVariable to 1, unless the user has set it: 1.17 would otherwise emulate reads on
// p4d and p5. But that value makes every release abort on a device that lacks them, which only a
// child's trial shows. So the value lies in memory that children share, and one can take it back.
// Make it while there is only one thread.
class DeviceRdmaDefault {
 public:
  DeviceRdmaDefault();

  bool is_in_force() const { return value_ != nullptr; }
  void TakeBack() const { *value_ = '0'; }

 private:
  char* value_ = nullptr;
};

}  // namespace rdmad::libfabric
