#pragma once

#include <functional>
#include <string>
#include <vector>

namespace rdmad::rpc {

// The addresses, as HOST:PORT, at which a node that listens on every interface may be found.
struct OwnAddresses {
  std::vector<std::string> routed;  // Those from which it sends to the catalog, and then to peers.
  std::vector<std::string> all;  // Of every running interface. Loopback only if there is no other.
};

// Takes some peers' addresses. Blocks.
using AddressFinder = std::function<OwnAddresses(const std::vector<std::string>& peers)>;

}  // namespace rdmad::rpc
