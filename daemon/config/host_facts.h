#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/host_port.h"

namespace rdmad {

std::string HostName();

// The memory limit of this process's control group, if it has one below the machine's memory.
std::optional<uint64_t> GroupLimitBytes();

// That, or else the machine's memory.
uint64_t MemoryLimitBytes();

// For a node that listens on every interface: the address that peers are likeliest to reach. It
// is the one that routes to the catalog, if that is elsewhere. Sends no packet.
std::string GuessOwnAddress(const std::optional<HostPort>& catalog, bool ipv4_only);

}  // namespace rdmad
