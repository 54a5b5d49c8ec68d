#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// How much of an open port an event has made useless.
enum class Loss : uint8_t {
  kConnections,  // Its link, an address or a partition. Its domain is as good as before.
  kDevice,
};

using OnLoss = std::function<void(Loss, const absl::Status& cause)>;

// Acknowledges the device's events, up to the first after which the port must be opened anew. It
// reports that one, and leaves the rest for the next opening's watcher.
std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                OnLoss on_loss);

}  // namespace rdmad::verbs
