#pragma once

#include <memory>

#include "transports/transport.h"

namespace rdmad {

struct VerbsOptions {
  absl::Duration stall_timeout = kDefaultStallTimeout;
};

// RDMA READs over plain RC queue pairs, on InfiniBand and RoCE. If libibverbs is missing, Discover
// says so.
std::unique_ptr<Transport> NewVerbsTransport(const VerbsOptions& options);

}  // namespace rdmad
