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

  // The GPUs have other ports, so this port probably leads to another network.
  bool is_for_storage = false;
};

// Which ports belong to which GPUs. A port is *beside* a GPU if their PCIe distance is the least of
// any port and GPU on the machine, and no equally near port of that GPU is faster. On most machines
// that means under one PCIe switch. GPUs are named by PCI address. Thread-safe, and only Load
// blocks.
class Proximity {
 public:
  using Loader = std::function<PciTopology()>;

  explicit Proximity(Loader load) : load_(std::move(load)) {}

  // Reads the PCIe topology. Until then, every distance is unknown.
  void Load();

  // Takes the ports that are open, and returns the role of each.
  std::vector<PortRole> SetPorts(const std::vector<const PortInfo*>& ports);

  PciDistance Distance(const std::string& gpu, const PortInfo& port) const;

  // Whether the GPU and the port are further apart than the machine's nearest pair. Peer-to-peer
  // traffic would then cross a CPU or a socket, which is slow or does not work.
  bool IsFar(const std::string& gpu, const PortInfo& port) const;

  // The names of the ports beside the GPU.
  std::vector<std::string> PortsBeside(const std::string& gpu) const;
  bool IsBeside(const std::string& gpu, const PortInfo& port) const;

 private:
  const Loader load_;

  mutable Mutex mutex_;
  PciTopology topology_ ABSL_GUARDED_BY(mutex_);
  // The least distance between any GPU and any port.
  PciDistance nearest_ ABSL_GUARDED_BY(mutex_) = PciDistance::kUnknown;
  std::map<std::string, std::vector<std::string>> beside_ ABSL_GUARDED_BY(mutex_);  // By GPU.
};

}  // namespace rdmad::gpu
