#pragma once

// A route's explanation, as one plain sentence. The details are in the route's findings.

#include <string>
#include <vector>

#include "transports/finding.h"

namespace rdmad::fabric {

// Why a better transport is not used.
struct StepDown {
  std::string transport;
  Problem problem = Problem::kUnexpected;
  std::string culprit;  // "this node" or "node 'b'". Empty if the fault may be on either.
};

struct RouteSummary {
  std::string peer_node;              // Empty for an imaginary peer like this node.
  std::string transport;              // Empty if there is no route.
  std::vector<std::string> details;   // "8 rails", "MTU 4096"
  std::vector<std::string> left_out;  // Unused ports of that transport.
  std::vector<Problem> warnings;      // About the rails that are used.
  std::vector<StepDown> step_downs;
};

// "Using TCP (4 streams): this node has no RDMA device. To accept that, start rdmad with
// --transports tcp."
std::string RouteSentence(const RouteSummary& route);

}  // namespace rdmad::fabric
