#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "daemon/base/required_hardware.h"
#include "daemon/gpu/gpus.h"
#include "daemon/memory/quota.h"
#include "daemon/pull/delta_policy.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::api {

// All of a node's settings. Node hands each actor the few that it uses.
struct NodeConfig {
  std::string name;
  std::string cluster = "default";
  std::string address;  // The first address that peers are given (see Reachability), or empty.
  std::string join;     // The catalog's address, or etcd's URL. Empty to host it here.
  bool tls = false;
  wire::Encryption encryption = wire::ENCRYPT_NONE;
  RequiredHardware required;
  uint64_t host_memory_bytes = 0;
  // Fault in a push's pages before its client does, so that they are charged to the daemon's
  // cgroup.
  bool owns_pages = false;
  // Fault in a training loop's next segment early. Off in simulations, whose segments may be far
  // too large for that.
  bool prepares_segments = false;
  std::optional<uint64_t> gpu_memory_bytes;  // For each GPU.
  gpu::Gpus::DriverLoader load_gpu_driver = GpuDriver::Load;
  gpu::Proximity::Loader read_pci_topology = [] { return gpu::PciTopology(); };
  std::vector<memory::Quota> quotas;
  double rate_limit = 0;  // Bytes a second, for each direction. Zero for none.
  pull::DeltaMode delta = pull::DeltaMode::kAuto;
  int keep = 2;
  size_t max_spare_segments = SIZE_MAX;  // In host memory, where each holds a descriptor.
  std::string store;  // This cluster's folder in the store. Empty if there is none.
  bool persist = false;
  std::string removal_log;      // A file that outlasts this process. Empty for none.
  absl::Duration clock_offset;  // Calendar time minus the runtime's time.
  uint64_t workspace_bytes = UINT64_MAX;
};

}  // namespace rdmad::api
