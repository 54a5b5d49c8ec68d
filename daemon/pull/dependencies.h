#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "daemon/actor/mailbox.h"
#include "daemon/actor/wall_clock.h"
#include "daemon/plan/workspace.h"
#include "daemon/pull/delta_policy.h"
#include "daemon/rpc/peer.h"
#include "daemon/rpc/peer_caller.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::archive {
class Archive;
}  // namespace rdmad::archive

namespace rdmad::catalog {
class Catalog;
class Roster;
}  // namespace rdmad::catalog

namespace rdmad::fabric {
class Fabric;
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

// What PullService and its jobs use from the rest of the node. PullService owns it, and its jobs
// hold references.
struct Dependencies {
  ActorRef<PullService> pull_service;
  ActorRef<archive::Archive> archive;
  ActorRef<catalog::Catalog> catalog;
  ActorRef<plan::Documents> documents;
  ActorRef<fabric::Fabric> fabric;
  ActorRef<memory::Memory> memory;
  ActorRef<metrics::Monitor> monitor;
  ActorRef<plan::Planner> planner;
  ActorRef<catalog::Roster> roster;
  ActorRef<parts::Versions> versions;

  Runtime& runtime;
  wire::Process self;
  rpc::PeerCaller peers;
  WallClock clock;
  std::shared_ptr<gpu::Gpus> gpus;  // For workers.
  plan::Workspace workspace;

  double rate_limit = 0;  // Bytes a second, for each direction. Zero for none.
  DeltaMode delta = DeltaMode::kAuto;
  std::string store;  // This cluster's folder in the store. Empty if there is none.

  bool IsSelf(const wire::Process& process) const { return rpc::IsSameProcess(process, self); }
};

}  // namespace rdmad::pull
