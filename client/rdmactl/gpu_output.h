#pragma once

#include <string>

#include "client/rdmactl/network_output.h"

namespace rdmad::ctl {

Json AsJson(const v1::TestGpusResponse& response);

// The driver, the GPUs, and each one's rung with its nearest ports.
std::string FormatGpus(const v1::TestGpusResponse& response, FindingList& findings);

}  // namespace rdmad::ctl
