#pragma once

#include <memory>

#include "daemon/edge/tls_folder.h"
#include "daemon/rpc/network.h"

namespace rdmad::edge {

// Calls other daemons over gRPC. Destroying it cancels the calls that are under way. `tls` is null
// for plain text, or else must outlive the network. With `own_user_only`, which is for plain text,
// it calls only processes of this user on this host.
std::unique_ptr<rpc::Network> NewGrpcNetwork(const TlsFolder* tls, bool own_user_only);

}  // namespace rdmad::edge
