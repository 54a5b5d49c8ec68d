#include "daemon/gpu/proximity.h"

#include <algorithm>
#include <utility>

namespace rdmad::gpu {
namespace {

using Ports = std::vector<const PortInfo*>;

double FastestOf(const Ports& ports) {
  double gbps = 0;
  for (const PortInfo* port : ports) gbps = std::max(gbps, port->rated_gbps);
  return gbps;
}

// Marks an RDMA port that is beside no GPU as a storage port, if such ports are fewer than the
// GPUs' ports, or if it is slower. So a machine with one GPU and many equal NICs uses all its NICs.
void MarkStoragePorts(const Ports& ports, std::vector<PortRole>& roles) {
  Ports of_gpus;
  size_t others = 0;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (roles[i].gpu_group != 0) of_gpus.push_back(ports[i]);
    if (roles[i].gpu_group == 0 && ports[i]->rdma) ++others;
  }
  const double gbps = FastestOf(of_gpus);
  for (size_t i = 0; i < ports.size(); ++i) {
    const PortInfo& port = *ports[i];
    roles[i].is_for_storage =
        port.rdma && roles[i].gpu_group == 0 && (port.rated_gbps < gbps || others < of_gpus.size());
  }
}

}  // namespace

void Proximity::Load() {
  PciTopology read = load_();
  const MutexLock lock(mutex_);
  topology_ = std::move(read);
}

std::vector<PortRole> Proximity::SetPorts(const Ports& ports) {
  Ports candidates = ports;
  std::erase_if(candidates, [fastest = FastestOf(ports)](const PortInfo* port) {
    return !port->rdma || IsFarSlower(port->rated_gbps, fastest);
  });

  const MutexLock lock(mutex_);
  nearest_ = PciDistance::kUnknown;
  for (const std::string& gpu : topology_.gpus) {
    for (const PortInfo* port : candidates) {
      nearest_ = std::min(nearest_, topology_.Between(gpu, port->pci_address));
    }
  }

  beside_.clear();
  std::vector<PortRole> roles(ports.size());
  if (nearest_ == PciDistance::kUnknown) return roles;
  for (uint32_t group = 0; const std::string& gpu : topology_.gpus) {
    ++group;
    Ports near;
    for (const PortInfo* port : candidates) {
      if (topology_.Between(gpu, port->pci_address) == nearest_) near.push_back(port);
    }
    for (const PortInfo* port : near) {
      if (port->rated_gbps < FastestOf(near)) continue;
      beside_[gpu].push_back(port->name);
      roles[std::ranges::find(ports, port) - ports.begin()].gpu_group = group;
    }
  }
  MarkStoragePorts(ports, roles);
  return roles;
}

PciDistance Proximity::Distance(const std::string& gpu, const PortInfo& port) const {
  const MutexLock lock(mutex_);
  return topology_.Between(gpu, port.pci_address);
}

bool Proximity::IsFar(const std::string& gpu, const PortInfo& port) const {
  const MutexLock lock(mutex_);
  const PciDistance distance = topology_.Between(gpu, port.pci_address);
  return distance != PciDistance::kUnknown && distance > nearest_;
}

std::vector<std::string> Proximity::PortsBeside(const std::string& gpu) const {
  const MutexLock lock(mutex_);
  const auto found = beside_.find(gpu);
  return found == beside_.end() ? std::vector<std::string>() : found->second;
}

bool Proximity::IsBeside(const std::string& gpu, const PortInfo& port) const {
  return std::ranges::count(PortsBeside(gpu), port.name) > 0;
}

}  // namespace rdmad::gpu
