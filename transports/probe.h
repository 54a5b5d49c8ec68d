#pragma once

// A path counts as usable only after bytes crossed it and compared equal (LOUD). The probe spans
// many packets, because a wrong MTU or GID passes every step before that.

#include <string>

#include "transports/transport.h"

namespace rdmad {

// Exposes the pattern that readers probe for. Blocks.
absl::StatusOr<Grant> ExposeProbe(Port& port);

// Connects `channel`, which came from `port`, and starts to read the holder's pattern. Blocks
// until then; `done` gets the verdict. The caller keeps the channel alive meanwhile.
void ConnectAndProbe(Port& port, Channel& channel, const std::string& holder_address,
                     const std::string& holder_host, RemoteSlice pattern, ReadDone done);

}  // namespace rdmad
