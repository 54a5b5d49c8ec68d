#include "daemon/api/node_handle.h"

#include <functional>
#include <utility>

#include "daemon/api/peer_api.h"
#include "daemon/gpu/gpus.h"

namespace rdmad::api {
namespace {

wire::Process NewLife(const std::string& node, Runtime& runtime) {
  wire::Process process;
  process.set_node(node);
  process.set_incarnation(runtime.Random());
  return process;
}

}  // namespace

NodeHandle::NodeHandle(Runtime& node_runtime, rpc::Network& network, NodeConfig node_config)
    : runtime(node_runtime),
      config(std::move(node_config)),
      gpus(std::make_shared<gpu::Gpus>(config.load_gpu_driver, config.read_pci_topology)),
      self(NewLife(config.name, runtime)),
      peers(network, self, config.cluster, config.encryption,
            std::bind_front(ServePeer, std::cref(*this))) {}

}  // namespace rdmad::api
