#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/units.h"
#include "daemon/api/local_api.h"
#include "daemon/api/node.h"
#include "tests/sim/sim_gpu.h"
#include "tests/sim/sim_network.h"
#include "tests/sim/sim_transport.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

// The real actors of several nodes, on a simulated clock, network and pair of transports. The node
// named "catalog" hosts it, and is started with the cluster.
class SimCluster {
 public:
  explicit SimCluster(uint64_t seed);
  ~SimCluster();

  // Starts a node, or a new life of one, and does not wait for it.
  void Launch(const std::string& name, std::optional<uint64_t> memory_bytes = {});
  void AwaitReady(const std::string& name);
  void Start(const std::string& name, std::optional<uint64_t> memory_bytes = {});
  std::vector<std::string> ListRunning() const;
  void Crash(const std::string& name);
  bool IsRunning(const std::string& name) const { return running_.contains(name); }

  // The node's current life, which stays valid after a crash.
  const NodeHandle& node(const std::string& name) const { return *running_.at(name).context; }

  // Runs the simulation until `ask` has been answered. Every wait has a deadline (BOUNDED), so
  // going unanswered is a bug, and throws.
  template <typename T>
  absl::StatusOr<T> Await(absl::FunctionRef<void(Reply<T>)> ask) {
    const auto result = std::make_shared<std::optional<absl::StatusOr<T>>>();
    ask(Reply<T>([result](absl::StatusOr<T> answer) { *result = std::move(answer); }));
    if (!runtime.RunUntil([&] { return result->has_value(); }, absl::Hours(1))) {
      throw std::runtime_error("a request was never answered");
    }
    return std::move(**result);
  }

  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(const NodeHandle& to, const Request& request) {
    return Await<Response>([&](Reply<Response> reply) { Serve(to, request, std::move(reply)); });
  }

  StatusReport Status(const std::string& name);

  // It first gives readers that have finished the time to tell their counts.
  uint64_t BytesSent(const std::string& name);
  std::vector<uint64_t> ListVersions(const std::string& name);
  absl::Status Remove(const std::string& name, std::optional<uint64_t> version = {});

  // Gives a node GPUs, from its next life on.
  void AddGpus(const std::string& name, int count, uint64_t memory_bytes) {
    gpus[name] = NewSimGpus(name, count, memory_bytes);
  }

  std::map<std::string, SimGpus> gpus;                                     // By node.
  NodeConfig defaults = {.join = "catalog:1", .host_memory_bytes = kGiB};  // For later launches.
  Node::StoreFactory new_store = NewBuiltInStore;                          // Likewise.
  SimRuntime runtime;
  SimNetwork network{runtime};
  SimWire fast{runtime, "fast", 2};  // The first choice.
  SimWire slow{runtime, "slow"};

 private:
  struct Life {
    const NodeHandle* context;
    std::unique_ptr<Node> root;
  };

  std::list<NodeHandle> contexts_;
  std::map<std::string, Life> running_;
};

// The model that simulated clients use, unless they name another.
inline constexpr const char* kSimModel = "policy";

}  // namespace rdmad::test
