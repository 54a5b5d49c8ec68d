#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace rdmad {

// Whether a shell pattern names a port ("mlx5_0:1") or its whole device ("mlx5_*").
bool NamesPort(const std::string& pattern, const std::string& port_name);

// The user's --devices and --exclude-devices.
struct DeviceFilter {
  std::vector<std::string> allowed;  // Empty allows all.
  std::vector<std::string> excluded;

  absl::Status Check(const std::string& port_name) const;
};

}  // namespace rdmad
