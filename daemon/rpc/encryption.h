#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::rpc {

// The value as --encrypt spells it.
std::string NameOf(wire::Encryption encryption);

// Refuses a request that leads to a transfer of weights, on any transport, if the caller's
// --encrypt differs from this node's. Otherwise the laxer node could pass the weights on in a way
// that the stricter node forbids. The error names both nodes. Catalog requests are always allowed,
// so that a pull gets far enough to report this error.
absl::Status CheckEncryption(const std::string& node, wire::Encryption encryption,
                             const wire::Request& request);

}  // namespace rdmad::rpc
