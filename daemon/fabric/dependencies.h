#pragma once

#include <memory>
#include <optional>

#include "daemon/actor/mailbox.h"
#include "daemon/base/required_hardware.h"
#include "daemon/rpc/peer_caller.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::gpu {
class Gpus;
}  // namespace rdmad::gpu

namespace rdmad::fabric {

class Fabric;

// What Fabric and its jobs use from the rest of the node. Fabric owns it, and its jobs hold
// references.
struct Dependencies {
  ActorRef<Fabric> fabric;

  Runtime& runtime;
  wire::Process self;
  rpc::PeerCaller peers;
  std::shared_ptr<gpu::Gpus> gpus;  // For workers.

  std::optional<uint64_t> gpu_memory_bytes;  // For each GPU.
  RequiredHardware required;
};

}  // namespace rdmad::fabric
