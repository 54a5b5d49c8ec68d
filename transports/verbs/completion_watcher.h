#pragma once

#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// Sleeps on the port's one completion channel, and has the reader of a completion queue take a step
// when that queue has news. It must run on the same thread as they do.
std::shared_ptr<Poller::Source> NewCompletionWatcher(std::shared_ptr<const Device> device);

}  // namespace rdmad::verbs
