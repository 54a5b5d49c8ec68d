#pragma once

#include <memory>

#include "common/listener.h"
#include "common/poller.h"
#include "daemon/api/node_handle.h"

namespace rdmad::edge {

// Serves the descriptor socket, as proto/rdmad/v1/daemon.proto describes it, until `poller` stops.
// `node` must live until then. The sessions close when `poller` is destroyed.
void ServeSessions(std::shared_ptr<Listener> listener, const api::NodeHandle& node, Poller& poller);

}  // namespace rdmad::edge
