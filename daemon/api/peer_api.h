#pragma once

#include "daemon/api/node_handle.h"

namespace rdmad::api {

// Checks who is calling, and for whom, and posts the request to the actor that serves it.
// Thread-safe.
void ServePeer(const NodeHandle& node, wire::Request request, Reply<wire::Response> reply);

}  // namespace rdmad::api
