#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transports/discovery/inventory.h"
#include "transports/discovery/verbs_library.h"
#include "transports/verbs/cm_library.h"
#include "transports/verbs/gid.h"
#include "transports/verbs/partition.h"

namespace rdmad::verbs {

// The payload size of an ibv_mtu.
constexpr int MtuBytes(int mtu) { return 128 << mtu; }

struct DeviceSettings {
  std::optional<int> gid_index;
  bool prefer_rdma_cm = false;
  Tuning tuning;
};

// An open, active port that can carry RC queue pairs. Everything made from it keeps it alive.
struct Device {
  static absl::StatusOr<std::shared_ptr<const Device>> Open(std::shared_ptr<const Library> library,
                                                            const RdmaPort& found,
                                                            const DeviceSettings& settings);

  bool is_iwarp() const { return context->device->transport_type == IBV_TRANSPORT_IWARP; }

  // RoCE devices claim the InfiniBand transport, and some a LID. Only the link layer tells.
  bool is_roce() const { return !is_iwarp() && port.link_layer == IBV_LINK_LAYER_ETHERNET; }

  bool is_infiniband() const { return !is_iwarp() && !is_roce(); }

  // What opening the port now would choose.
  absl::StatusOr<GidEntry> ChooseGid() const;
  absl::StatusOr<std::vector<Partition>> ChoosePartitions() const;

  // As it was given, if this link layer has a use for it.
  std::optional<uint8_t> traffic_class() const;

  // Safe, since nothing looks at a read's bytes before its completion.
  bool relaxes_ordering() const;

  // How many reads a queue pair may have outstanding, and how many it may serve at once.
  uint8_t initiator_depth() const;
  uint8_t responder_depth() const;

  std::shared_ptr<const Library> library;
  DeviceSettings settings;
  std::string device_name;
  uint8_t port_number = 0;
  PortInfo info;
  Handle<ibv_context> context = {nullptr, nullptr};
  ibv_device_attr limits = {};
  ibv_port_attr port = {};
  GidEntry gid;
  std::vector<Partition> partitions;

  // Set if the port connects through rdma_cm, and then bound to `cm_address`. That library has a
  // context of its own, in which `domain` and all queues are then made.
  std::unique_ptr<CmId> listener;
  InterfaceAddress cm_address;

  // Where the identifiers of connected queue pairs go. Nobody reads its events.
  std::shared_ptr<const CmChannel> parking;

  Handle<ibv_pd> domain = {nullptr, nullptr};

  // All the port's queue pairs share these: see QueuePair::Role.
  Handle<ibv_comp_channel> completions = {nullptr, nullptr};
  Handle<ibv_cq> holders_cq = {nullptr, nullptr};
};

}  // namespace rdmad::verbs
