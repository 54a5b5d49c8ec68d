#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "transports/transport.h"
#include "transports/verbs/tuning.h"

namespace rdmad {

class Inventory;
class PinLedger;

struct VerbsOptions {
  // Port name patterns, each with the GID index to use there. The last match wins.
  std::vector<std::pair<std::string, int>> gid_indexes;
  bool prefer_rdma_cm = false;
  verbs::Tuning tuning;
  bool libfabric_takes_efa = false;
  absl::Duration stall_timeout = kDefaultStallTimeout;
};

// RDMA READs over plain RC queue pairs, on InfiniBand, RoCE and iWARP from any vendor.
std::unique_ptr<Transport> NewVerbsTransport(std::shared_ptr<Inventory> inventory,
                                             std::shared_ptr<PinLedger> ledger,
                                             VerbsOptions options);

}  // namespace rdmad
