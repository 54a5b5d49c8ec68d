#pragma once

// What `doctor` says is encrypted, and what is not.

#include "client/rdmactl/commands.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::ctl {

// Describes the encryption of each kind of traffic between nodes, and of `route`, which weights
// take.
Output DescribeProtection(const v1::GetStatusResponse& status, const v1::Route& route);

}  // namespace rdmad::ctl
