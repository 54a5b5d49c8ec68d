#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "common/poller.h"
#include "transports/verbs/device.h"

namespace rdmad::verbs {

// How much of an open port an event has made useless.
enum class Loss : uint8_t {
  kConnections,  // The link, an address or a partition changed. The Domain is still good.
  kDevice,
};

using OnLoss = std::function<void(Loss, const absl::Status& cause)>;

// Reads and acknowledges the device's asynchronous events. At the first event that requires
// reopening the port, calls `on_loss` and stops. Later events are left for the next watcher.
std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                OnLoss on_loss);

}  // namespace rdmad::verbs
