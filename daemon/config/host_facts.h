#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/host_port.h"
#include "daemon/rpc/own_addresses.h"

namespace rdmad::config {

std::string HostName();

// The memory limit of this process's control group, if it has one below the machine's memory.
std::optional<uint64_t> GroupLimitBytes();

// That, or else the machine's memory.
uint64_t MemoryLimitBytes();

// For a node that listens on `port` of every interface. It may wait for DNS, but sends nothing to
// the catalog or the peers.
rpc::OwnAddresses FindOwnAddresses(uint16_t port, const std::vector<HostPort>& catalog,
                                   const std::vector<std::string>& peers);

// The one that peers are likeliest to reach, for as long as none has tried.
std::string GuessOwnAddress(uint16_t port, std::vector<HostPort> catalog);

}  // namespace rdmad::config
