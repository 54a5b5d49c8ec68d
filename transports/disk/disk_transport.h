#pragma once

#include <filesystem>
#include <memory>

#include "transports/transport.h"

namespace rdmad {

inline constexpr const char* kDiskTransport = "disk";

// The shared folder as a transport: Expose writes a file, and Read reads it. Two nodes use this
// only to test that they share the folder, and to measure its speed. Weights do not pass through
// it: they are written once for all readers, as whole versions. See daemon/archive/.
std::unique_ptr<Transport> NewDiskTransport(const std::filesystem::path& store);

}  // namespace rdmad
