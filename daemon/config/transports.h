#pragma once

#include <memory>
#include <vector>

#include "daemon/config/options.h"
#include "transports/tcp/tls.h"
#include "transports/transport.h"

namespace rdmad::config {

// The transports that the options allow, best first. Call it before the process has a second
// thread or any socket: it may fork. `certificates` is empty if there are none.
absl::StatusOr<std::vector<std::shared_ptr<Transport>>> MakeTransports(
    const Options& options, int threads, const tcp::Tls::Source& certificates);

}  // namespace rdmad::config
