#pragma once

#include <memory>

#include "daemon/edge/tls_folder.h"
#include "daemon/network/network.h"

namespace rdmad {

// Calls other daemons over gRPC. Destroying it cancels the calls that are under way. `tls` is null
// for plain text, or else must outlive the network.
std::unique_ptr<Network> NewGrpcNetwork(const TlsFolder* tls);

}  // namespace rdmad
