#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "daemon/actor/mailbox.h"
#include "daemon/actor/reply.h"
#include "daemon/engine/piece_table.h"

namespace rdmad::fabric {
class Fabric;
}  // namespace rdmad::fabric

namespace rdmad::gpu {
class Gpus;
}  // namespace rdmad::gpu

namespace rdmad::metrics {
class Monitor;
}  // namespace rdmad::metrics

namespace rdmad::parts {
class Versions;
}  // namespace rdmad::parts

namespace rdmad::serve {

class PieceServer;

// What PieceServer and its jobs use from the rest of the node. PieceServer owns it, and its jobs
// hold references.
struct Dependencies {
  ActorRef<PieceServer> piece_server;
  ActorRef<fabric::Fabric> fabric;
  ActorRef<metrics::Monitor> monitor;
  ActorRef<parts::Versions> versions;

  std::string node_name;
  std::shared_ptr<gpu::Gpus> gpus;  // For workers.

  // Finds this node's copies of a version that was pushed on other nodes.
  std::function<void(uint64_t version_id, Reply<std::vector<engine::PieceTableRef>>)> find_copies;

  double rate_limit = 0;  // Bytes a second, for each direction. Zero for none.
};

}  // namespace rdmad::serve
