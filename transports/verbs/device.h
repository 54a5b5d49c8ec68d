#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "common/poller.h"
#include "transports/transport.h"
#include "transports/verbs/gid.h"
#include "transports/verbs/library.h"

namespace rdmad::verbs {

// Every port of every device, named "mlx5_0:1".
absl::StatusOr<std::vector<std::string>> ListPorts(const Library& library);

// The payload size of an ibv_mtu.
constexpr int MtuBytes(int mtu) { return 128 << mtu; }

// An open, active port that can carry RC queue pairs. Everything made from it keeps it alive.
struct Device {
  static absl::StatusOr<std::shared_ptr<const Device>> Open(std::shared_ptr<const Library> library,
                                                            const std::string& port_name);

  bool is_roce() const { return port.link_layer == IBV_LINK_LAYER_ETHERNET; }
  PortInfo Describe() const;

  std::shared_ptr<const Library> library;
  std::string name;
  uint8_t port_number = 0;
  Handle<ibv_context> context = {nullptr, nullptr};
  Handle<ibv_pd> domain = {nullptr, nullptr};
  ibv_device_attr limits = {};
  ibv_port_attr port = {};
  GidEntry gid;
};

// A segment's registration with one device.
struct MemoryRegion {
  static absl::StatusOr<std::shared_ptr<MemoryRegion>> Register(
      std::shared_ptr<const Device> device, const Segment& segment);

  std::shared_ptr<const Device> device;
  Handle<ibv_mr> region;
};

// Acknowledges the device's events, and reports those after which the port must be opened anew.
std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                Transport::PortFailed on_failure);

}  // namespace rdmad::verbs
