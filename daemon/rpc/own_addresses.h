#pragma once

#include <functional>
#include <string>
#include <vector>

namespace rdmad::rpc {

// The addresses, as HOST:PORT, at which a node that listens on every interface may be found.
struct OwnAddresses {
  // The source addresses of its routes: to the catalog first, then to peers.
  std::vector<std::string> routed;
  // Every running interface's address. Loopback only if there is no other.
  std::vector<std::string> all;
};

// Finds this node's addresses, given the addresses of some peers. Blocks.
using AddressFinder = std::function<OwnAddresses(const std::vector<std::string>& peers)>;

}  // namespace rdmad::rpc
