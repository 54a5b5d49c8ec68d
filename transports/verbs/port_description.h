#pragma once

#include <vector>

#include "transports/verbs/device.h"

namespace rdmad::verbs {

// Adds to `info` what opening the port has shown: how it is paired, and what users should know.
void DescribePort(const Device& device, const NicFamily& family, const std::vector<GidEntry>& table,
                  PortInfo& info);

}  // namespace rdmad::verbs
