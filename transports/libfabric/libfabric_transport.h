#pragma once

#include <memory>
#include <string>

#include "transports/transport.h"

namespace rdmad {

class Inventory;
class PinLedger;

struct LibfabricOptions {
  std::string provider = "efa";

  // The verbs transport already explains a node with no RDMA device, so Discover need not.
  bool verbs_explains_absence = false;

  bool uses_gpus = true;
  absl::Duration stall_timeout = kDefaultStallTimeout;
};

// Returns whether the CPU moves this provider's bytes, so that it is no better than our own TCP.
bool IsSoftwareProvider(const std::string& provider);

// RMA reads between reliable datagram endpoints. Written for EFA, but other providers work too.
// Loads the library only if there is a device for it to drive. May fork, and change the
// environment: see ChildTrial.
std::unique_ptr<Transport> NewLibfabricTransport(std::shared_ptr<Inventory> inventory,
                                                 std::shared_ptr<PinLedger> ledger,
                                                 LibfabricOptions options);

}  // namespace rdmad
