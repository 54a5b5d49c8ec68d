#pragma once

// Conversions between the transports' types and the messages for peers and users.

#include "daemon/fabric/rail.h"

namespace rdmad::fabric {

wire::RemoteSlice ToWire(const RemoteSlice& slice);
RemoteSlice FromWire(const wire::RemoteSlice& message);

wire::Finding ToWire(const Finding& finding);
Finding FromWire(const wire::Finding& message);

wire::Ports ToWire(const LocalPorts& ports);

v1::Finding ToApi(const Finding& finding);

}  // namespace rdmad::fabric
