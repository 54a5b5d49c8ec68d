#include "daemon/node_context.h"

#include <utility>

#include "daemon/gpu/gpus.h"

namespace rdmad {

NodeContext::NodeContext(Runtime& node_runtime, Network& node_network, NodeConfig node_config)
    : runtime(node_runtime),
      network(node_network),
      config(std::move(node_config)),
      gpus(std::make_shared<Gpus>()) {
  self.set_node(config.name);
  self.set_incarnation(runtime.Random());
}

}  // namespace rdmad
