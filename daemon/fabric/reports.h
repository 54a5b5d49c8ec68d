#pragma once

// Puts what is known of ports and pairs into words (LOUD).

#include <map>
#include <string>

#include "daemon/fabric/pairing.h"
#include "daemon/fabric/rail.h"

namespace rdmad::fabric {

// The verdict for each port, and the route that a peer like this node would get.
v1::ListDevicesResponse DescribeDevices(const LocalPorts& ports);

// Describes the best rails, why each other port is left out, and what ruled out the better
// transports. With no rail, the route's transport is empty. `rails` must include the pairing's best
// rails.
v1::Route DescribeRoute(const std::string& peer_node, const Pairing& pairing,
                        const std::map<PortNames, RailUse>& rails);

// For a peer that does not answer on its control port.
v1::Route DescribeUnreachable(const std::string& peer_node, const absl::Status& cause);

// The error for a pull that has no rail, with what ruled out each transport.
absl::Status ExplainNoRoute(const std::string& peer_node, const Pairing& pairing);

// `use` is null for a pair that has not passed.
v1::Rail DescribePair(const PortPair& pair, const RailUse* use);

// Why `pair.is_possible()` is false.
Finding ExplainImpossible(const std::string& peer_node, const PortPair& pair);

// The problem behind each transport that the route passes over.
std::vector<std::string> ListFallbackCodes(const std::string& node, const Pairing& pairing);

}  // namespace rdmad::fabric
