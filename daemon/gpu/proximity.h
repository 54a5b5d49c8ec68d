#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "daemon/gpu/topology.h"
#include "transports/transport.h"

namespace rdmad::gpu {

// What a port is for, going by where it is plugged in.
struct PortRole {
  // Ports that are beside the same GPUs have the same number. Zero if it is beside none.
  uint32_t gpu_group = 0;

  // Other ports were put there for the GPUs, so this one probably leads to another network.
  bool is_for_storage = false;
};

// Which ports belong to which GPUs. A port is *beside* a GPU if no port is nearer to any GPU, and
// none that is as near to this one is faster. On most machines that means under one PCIe switch.
// GPUs go by their PCI addresses. Thread-safe, and only Load blocks.
class Proximity {
 public:
  using Loader = std::function<PciTopology()>;

  explicit Proximity(Loader load) : load_(std::move(load)) {}

  // Until this, every distance is unknown.
  void Load();

  // Those that are open. Returns the role of each.
  std::vector<PortRole> SetPorts(const std::vector<const PortInfo*>& ports);

  PciDistance Distance(const std::string& gpu, const PortInfo& port) const;

  // Whether peer-to-peer traffic between the two would go through a CPU, on a machine that is built
  // to avoid that, or between sockets. Such traffic is slow, or does not work.
  bool IsFar(const std::string& gpu, const PortInfo& port) const;

  // By name.
  std::vector<std::string> PortsBeside(const std::string& gpu) const;
  bool IsBeside(const std::string& gpu, const PortInfo& port) const;

 private:
  const Loader load_;

  mutable Mutex mutex_;
  PciTopology topology_ ABSL_GUARDED_BY(mutex_);
  PciDistance nearest_ ABSL_GUARDED_BY(mutex_) = PciDistance::kUnknown;  // Of any GPU and port.
  std::map<std::string, std::vector<std::string>> beside_ ABSL_GUARDED_BY(mutex_);  // By GPU.
};

}  // namespace rdmad::gpu
