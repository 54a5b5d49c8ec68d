#pragma once

#include <vector>

#include "transports/finding.h"

namespace rdmad::libfabric {

// Makes this process's environment safe for libfabric: unsets the variables that would make the
// EFA provider abort, and returns a finding for each. Call it while there is only one thread.
std::vector<Finding> VetEnvironment();

}  // namespace rdmad::libfabric
