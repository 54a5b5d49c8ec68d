#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::rpc {

// As in --encrypt.
std::string NameOf(wire::Encryption encryption);

// Weights pass only between nodes that have the same --encrypt, on any transport: the laxer node
// would pass them on in a way that the stricter one forbids. So this refuses every request that
// leads to weights, and names both nodes. The catalog is open to all, which lets a pull say why.
absl::Status CheckEncryption(const std::string& node, wire::Encryption encryption,
                             const wire::Request& request);

}  // namespace rdmad::rpc
