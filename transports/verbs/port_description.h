#pragma once

#include <vector>

#include "transports/verbs/device.h"

namespace rdmad::verbs {

// Adds to `info` what opening the port revealed: the fields that pair it with peers, and findings.
void DescribePort(const Device& device, const NicFamily& family, const std::vector<GidEntry>& table,
                  PortInfo& info);

}  // namespace rdmad::verbs
