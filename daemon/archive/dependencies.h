#pragma once

#include <cstdint>
#include <string>

#include "daemon/actor/mailbox.h"
#include "daemon/rpc/peer.h"
#include "daemon/rpc/peer_caller.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {
class Catalog;
}  // namespace rdmad::catalog

namespace rdmad::parts {
class Versions;
}  // namespace rdmad::parts

namespace rdmad::plan {
class Documents;
class Planner;
}  // namespace rdmad::plan

namespace rdmad::archive {

class Archive;

// What Archive and its jobs use from the rest of the node. Archive owns it, and its jobs hold
// references.
struct Dependencies {
  ActorRef<Archive> archive;
  ActorRef<catalog::Catalog> catalog;
  ActorRef<plan::Documents> documents;
  ActorRef<plan::Planner> planner;
  ActorRef<parts::Versions> versions;

  Runtime& runtime;
  wire::Process self;
  rpc::PeerCaller peers;

  std::string store;  // This cluster's folder in the store. Empty if there is none.
  bool persist = false;

  bool IsSelf(const wire::Process& process) const { return rpc::IsSameProcess(process, self); }
};

}  // namespace rdmad::archive
