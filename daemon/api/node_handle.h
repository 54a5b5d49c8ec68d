#pragma once

#include <memory>

#include "daemon/actor/mailbox.h"
#include "daemon/actor/wall_clock.h"
#include "daemon/api/node_config.h"
#include "daemon/plan/workspace.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::archive {
class Archive;
}  // namespace rdmad::archive

namespace rdmad::catalog {
class Catalog;
class CatalogHost;
class Roster;
}  // namespace rdmad::catalog

namespace rdmad::fabric {
class Fabric;
class Reachability;
}  // namespace rdmad::fabric

namespace rdmad::gpu {
class Gpus;
}  // namespace rdmad::gpu

namespace rdmad::memory {
class Memory;
}  // namespace rdmad::memory

namespace rdmad::metrics {
class Monitor;
}  // namespace rdmad::metrics

namespace rdmad::parts {
class Versions;
}  // namespace rdmad::parts

namespace rdmad::plan {
class Documents;
class Planner;
}  // namespace rdmad::plan

namespace rdmad::pull {
class PullService;
}  // namespace rdmad::pull

namespace rdmad::push {
class Committer;
class Pushes;
}  // namespace rdmad::push

namespace rdmad::serve {
class PieceServer;
}  // namespace rdmad::serve

namespace rdmad::api {

class Node;

// How the edge reaches a node: its identity, and its actors' addresses. It never changes, and
// outlives the Node. No other actor sees it: Node gives each actor only the parts that it uses.
struct NodeHandle {
  NodeHandle(Runtime& node_runtime, rpc::Network& network, NodeConfig node_config);
  NodeHandle(const NodeHandle&) = delete;
  NodeHandle& operator=(const NodeHandle&) = delete;

  bool IsSelf(const wire::Process& process) const { return rpc::IsSameProcess(process, self); }

  Runtime& runtime;
  const NodeConfig config;
  const std::shared_ptr<gpu::Gpus> gpus;                    // For workers.
  const plan::Workspace workspace{config.workspace_bytes};  // For workers.
  const wire::Process self;
  const WallClock clock{runtime, config.clock_offset};
  const rpc::PeerCaller peers;

  const ActorRef<Node> node{runtime, "node"};
  const ActorRef<archive::Archive> archive{runtime, "archive"};
  const ActorRef<catalog::Catalog> catalog{runtime, "catalog"};
  const ActorRef<catalog::CatalogHost> catalog_host{runtime, "catalog-host"};
  const ActorRef<push::Committer> committer{runtime, "committer"};
  const ActorRef<plan::Documents> documents{runtime, "documents"};
  const ActorRef<fabric::Fabric> fabric{runtime, "fabric"};
  const ActorRef<memory::Memory> memory{runtime, "memory"};
  const ActorRef<metrics::Monitor> monitor{runtime, "monitor"};
  const ActorRef<plan::Planner> planner{runtime, "planner"};
  const ActorRef<push::Pushes> pushes{runtime, "pushes"};
  const ActorRef<fabric::Reachability> reachability{runtime, "reachability"};
  const ActorRef<catalog::Roster> roster{runtime, "roster"};
  const ActorRef<pull::PullService> pull_service{runtime, "scheduler"};
  const ActorRef<serve::PieceServer> piece_server{runtime, "supplier"};
  const ActorRef<parts::Versions> versions{runtime, "versions"};
};

}  // namespace rdmad::api
