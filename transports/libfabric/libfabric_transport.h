#pragma once

#include <memory>
#include <string>

#include "transports/transport.h"

namespace rdmad {

class Inventory;
class PinLedger;

struct LibfabricOptions {
  std::string provider = "efa";
  bool verbs_explains_absence = false;  // A node with no EFA device then needs no word from here.
  bool uses_gpus = true;
  absl::Duration stall_timeout = kDefaultStallTimeout;
};

// Whether the CPU moves this provider's bytes, so that it has nothing over our own TCP.
bool IsSoftwareProvider(const std::string& provider);

// RMA reads between reliable datagram endpoints: written for EFA, and open to other providers.
// Loads the library only if there is something for it to drive. May fork, and change the
// environment: see ChildTrial.
std::unique_ptr<Transport> NewLibfabricTransport(std::shared_ptr<Inventory> inventory,
                                                 std::shared_ptr<PinLedger> ledger,
                                                 LibfabricOptions options);

}  // namespace rdmad
