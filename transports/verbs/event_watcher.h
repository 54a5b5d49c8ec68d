#pragma once

#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// Acknowledges the device's events, and reports those after which the port must be opened anew.
std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                Transport::PortFailed on_failure);

}  // namespace rdmad::verbs
