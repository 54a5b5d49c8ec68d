#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/host_port.h"
#include "daemon/rpc/own_addresses.h"

namespace rdmad::config {

std::string HostName();

// The memory limit of this process's cgroup, if that is below the machine's memory.
std::optional<uint64_t> GroupLimitBytes();

// The cgroup's memory limit, or the machine's memory if there is no lower limit.
uint64_t MemoryLimitBytes();

// Finds the addresses of a node that listens on `port` of every interface. May block on DNS, but
// sends nothing to the catalog or the peers.
rpc::OwnAddresses FindOwnAddresses(uint16_t port, const std::vector<HostPort>& catalog,
                                   const std::vector<std::string>& peers);

// The address that peers are most likely to reach, for use until a peer has tested it.
std::string GuessOwnAddress(uint16_t port, std::vector<HostPort> catalog);

}  // namespace rdmad::config
