#pragma once

#include <memory>

#include "daemon/network/network.h"

namespace rdmad {

// Calls other daemons over gRPC. Destroying it cancels the calls that are under way.
std::unique_ptr<Network> NewGrpcNetwork();

}  // namespace rdmad
