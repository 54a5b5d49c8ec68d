#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/mailbox.h"
#include "daemon/network/network.h"
#include "daemon/planner/workspace.h"

namespace rdmad {

class Archive;
class Catalog;
class CatalogHost;
class Committer;
class Documents;
class Fabric;
class Gpus;
class Memory;
class Monitor;
class Node;
class Planner;
class Pushes;
class Reachability;
class Roster;
class Scheduler;
class Supplier;
class Versions;

// A limit on the host memory of a namespace, or of one model in it. A name of "*" gives each its
// own.
struct Quota {
  std::string name_space;
  std::string model;  // Empty for the namespace as a whole.
  uint64_t bytes = 0;
};

// When a node asks for deltas in place of whole pieces.
enum class DeltaMode : uint8_t { kAuto, kAlways, kNever };

struct NodeConfig {
  std::string name;
  std::string cluster = "default";
  std::string address;  // The first that peers are given: see Reachability. Empty if it has none.
  std::string join;     // The catalog's address, or etcd's URL. Empty to host it here.
  bool tls = false;
  wire::Encryption encryption = wire::ENCRYPT_NONE;
  uint64_t host_memory_bytes = 0;
  // Take the pages of a push before its client does, so that they count against this control group.
  bool owns_pages = false;
  std::optional<uint64_t> gpu_memory_bytes;  // For each GPU.
  std::vector<Quota> quotas;
  double rate_limit = 0;  // Bytes a second, for each direction. Zero for none.
  DeltaMode delta = DeltaMode::kAuto;
  int keep = 2;
  size_t max_spare_segments = SIZE_MAX;  // In host memory, where each holds a descriptor.
  std::string store;  // This cluster's folder in the store. Empty if there is none.
  bool persist = false;
  std::string removal_log;      // A file that outlasts this process. Empty for none.
  absl::Duration clock_offset;  // From the runtime's time to the date.
  uint64_t workspace_bytes = UINT64_MAX;

  uint64_t GpuBudget(uint64_t total_bytes) const {
    return gpu_memory_bytes.value_or(total_bytes / 10);
  }
};

// What every actor of a node knows: who it is, and the others' addresses. It never changes.
struct NodeContext {
  NodeContext(Runtime& node_runtime, Network& node_network, NodeConfig node_config);

  bool IsSelf(const wire::Process& process) const {
    return process.node() == self.node() && process.incarnation() == self.incarnation();
  }

  uint64_t WallMicros() const {
    return static_cast<uint64_t>(absl::ToUnixMicros(runtime.Now() + config.clock_offset));
  }

  Runtime& runtime;
  Network& network;
  const NodeConfig config;
  const std::shared_ptr<Gpus> gpus;                   // For workers.
  const Workspace workspace{config.workspace_bytes};  // Likewise.
  wire::Process self;

  const ActorRef<Node> node{runtime, "node"};
  const ActorRef<Archive> archive{runtime, "archive"};
  const ActorRef<Catalog> catalog{runtime, "catalog"};
  const ActorRef<CatalogHost> catalog_host{runtime, "catalog-host"};
  const ActorRef<Committer> committer{runtime, "committer"};
  const ActorRef<Documents> documents{runtime, "documents"};
  const ActorRef<Fabric> fabric{runtime, "fabric"};
  const ActorRef<Memory> memory{runtime, "memory"};
  const ActorRef<Monitor> monitor{runtime, "monitor"};
  const ActorRef<Planner> planner{runtime, "planner"};
  const ActorRef<Pushes> pushes{runtime, "pushes"};
  const ActorRef<Reachability> reachability{runtime, "reachability"};
  const ActorRef<Roster> roster{runtime, "roster"};
  const ActorRef<Scheduler> scheduler{runtime, "scheduler"};
  const ActorRef<Supplier> supplier{runtime, "supplier"};
  const ActorRef<Versions> versions{runtime, "versions"};
};

}  // namespace rdmad
