#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/host_port.h"

namespace rdmad {

std::string HostName();

// The machine's memory, or the limit of this process's control group if that is lower.
uint64_t MemoryLimitBytes();

// For a node that listens on every interface: the address that peers are likeliest to reach. It
// is the one that routes to the catalog, if that is elsewhere. Sends no packet.
std::string GuessOwnAddress(const std::optional<HostPort>& catalog, bool ipv4_only);

}  // namespace rdmad
