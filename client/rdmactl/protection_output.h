#pragma once

// What `doctor` says is encrypted, and what is not.

#include "client/rdmactl/commands.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::ctl {

// For each way between nodes, and for `route`, which is the one that weights take.
Output DescribeProtection(const v1::GetStatusResponse& status, const v1::Route& route);

}  // namespace rdmad::ctl
