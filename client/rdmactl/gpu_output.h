#pragma once

#include <string>

#include "client/rdmactl/network_output.h"

namespace rdmad::ctl {

Json AsJson(const v1::TestGpusResponse& response);

// Formats the driver, the GPUs, and how each port reaches each GPU's memory.
std::string FormatGpus(const v1::TestGpusResponse& response, FindingList& findings);

}  // namespace rdmad::ctl
