#pragma once

#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// Waits on the port's one completion channel, and steps the reader of each completion queue that
// raises an event. It must run on the same thread as those readers.
std::shared_ptr<Poller::Source> NewCompletionWatcher(std::shared_ptr<const Device> device);

}  // namespace rdmad::verbs
