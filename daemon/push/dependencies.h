#pragma once

#include <cstdint>
#include <memory>

#include "daemon/actor/mailbox.h"
#include "daemon/plan/workspace.h"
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

namespace rdmad::push {

class Committer;
class Pushes;

// What Pushes and its jobs use from the rest of the node. Pushes owns it, and its jobs hold
// references.
struct Dependencies {
  ActorRef<Pushes> pushes;
  ActorRef<archive::Archive> archive;
  ActorRef<catalog::Catalog> catalog;
  ActorRef<Committer> committer;
  ActorRef<plan::Documents> documents;
  ActorRef<memory::Memory> memory;
  ActorRef<metrics::Monitor> monitor;
  ActorRef<plan::Planner> planner;
  ActorRef<catalog::Roster> roster;
  ActorRef<parts::Versions> versions;

  rpc::PeerCaller peers;
  wire::Process self;
  std::shared_ptr<gpu::Gpus> gpus;  // For workers.
  plan::Workspace workspace;

  bool owns_pages = false;
  bool persist = false;

  bool IsSelf(const wire::Process& process) const { return rpc::IsSameProcess(process, self); }
};

}  // namespace rdmad::push
