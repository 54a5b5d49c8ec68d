#pragma once

// --require: the hardware without which the daemon is not ready.

#include <string>

#include "daemon/config/options.h"

namespace rdmad::config {

absl::Status SetRequire(const std::string& value, Options& options);

// What --require says, if it was given. Otherwise a node with peers requires RDMA if --transports
// leaves it no other way to reach them.
RequiredHardware RequirementsOf(const Options& options);

// Refuses a requirement that another setting makes impossible to meet.
absl::Status CheckRequire(const Options& options);

}  // namespace rdmad::config
