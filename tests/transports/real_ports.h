#pragma once

#include <memory>
#include <string>

#include "transports/transport.h"

namespace rdmad::test {

// Opens another port of one of the conformance suite's kinds. Its traffic stays on this node.
absl::StatusOr<std::shared_ptr<Port>> OpenRealPort(const std::string& kind);

bool NeedsDevice(const std::string& kind);

}  // namespace rdmad::test
