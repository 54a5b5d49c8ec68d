#pragma once

#include <filesystem>
#include <memory>

#include "transports/transport.h"

namespace rdmad {

inline constexpr const char* kDiskTransport = "disk";

// The shared folder as a transport: a grant is a file, and a read reads it. That is how a pair of
// nodes proves that they share the folder, and how fast it is. Weights take a shorter way, as
// whole versions that are written once for all readers: see daemon/archive/.
std::unique_ptr<Transport> NewDiskTransport(const std::filesystem::path& store);

}  // namespace rdmad
