#pragma once

#include <string>

#include "daemon/actor/mailbox.h"
#include "daemon/actor/wall_clock.h"
#include "daemon/rpc/peer.h"
#include "daemon/rpc/peer_caller.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {

class Catalog;

// What Catalog and its jobs use from the rest of the node. Catalog owns it, and its jobs hold
// references.
struct Dependencies {
  ActorRef<Catalog> catalog;

  wire::Process self;
  rpc::PeerCaller peers;
  WallClock clock;

  std::string cluster = "default";
  std::string address;      // The first address that peers are given (see Reachability), or empty.
  std::string join;         // The catalog's address, or etcd's URL. Empty to host it here.
  std::string removal_log;  // A file that outlasts this process. Empty for none.

  bool IsSelf(const wire::Process& process) const { return rpc::IsSameProcess(process, self); }
};

}  // namespace rdmad::catalog
