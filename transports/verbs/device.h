#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transports/discovery/inventory.h"
#include "transports/discovery/verbs_library.h"
#include "transports/verbs/cm_library.h"
#include "transports/verbs/domain.h"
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
  // `kept` is the domain of an earlier opening of the same port, or null.
  static absl::StatusOr<std::shared_ptr<const Device>> Open(std::shared_ptr<const Library> library,
                                                            const RdmaPort& found,
                                                            const DeviceSettings& settings,
                                                            std::shared_ptr<const Domain> kept);

  bool is_iwarp() const { return context->device->transport_type == IBV_TRANSPORT_IWARP; }

  // RoCE devices report the InfiniBand transport, and some a LID, so go by the link layer.
  bool is_roce() const { return !is_iwarp() && port.link_layer == IBV_LINK_LAYER_ETHERNET; }

  bool is_infiniband() const { return !is_iwarp() && !is_roce(); }

  // These three return what opening the port now would find. A port that is not active is an error.
  absl::StatusOr<ibv_port_attr> QueryPort() const;
  absl::StatusOr<GidEntry> ChooseGid() const;
  absl::StatusOr<std::vector<Partition>> ChoosePartitions() const;

  // The configured traffic class. Absent on InfiniBand, which does not use one.
  std::optional<uint8_t> traffic_class() const;

  // Relaxed ordering is safe here, because nothing looks at a read's bytes before its completion.
  bool relaxes_ordering() const;

  // How many reads a queue pair may have outstanding, and how many it may serve at once.
  uint8_t initiator_depth() const;
  uint8_t responder_depth() const;

  std::shared_ptr<const Library> library;
  DeviceSettings settings;
  std::string device_name;
  uint8_t port_number = 0;
  PortInfo info;
  std::shared_ptr<ibv_context> context;
  ibv_device_attr limits = {};
  ibv_port_attr port = {};
  GidEntry gid;
  std::vector<Partition> partitions;

  // Set if the port connects through rdma_cm. It is bound to `cm_address`.
  std::unique_ptr<CmId> listener;
  InterfaceAddress cm_address;

  // The channel to which connected identifiers are moved. Nobody reads its events.
  std::shared_ptr<const CmChannel> parking;

  std::shared_ptr<const Domain> domain;

  // All the port's queue pairs share these: see QueuePair::Role.
  Handle<ibv_comp_channel> completions = {nullptr, nullptr};
  Handle<ibv_cq> holders_cq = {nullptr, nullptr};
};

}  // namespace rdmad::verbs
