#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "daemon/node_context.h"
#include "tests/sim/sim_runtime.h"

namespace rdmad::test {

// Control messages between simulated nodes, with random delays and so in any order.
class SimNetwork final : public Network {
 public:
  explicit SimNetwork(SimRuntime& runtime) : runtime_(runtime) {}

  void Call(const std::string& address, wire::Request request, absl::Duration timeout,
            Reply<wire::Response> reply) override;

  void Attach(const NodeContext& node) { nodes_[node.config.address] = &node; }

  // As when a process dies: calls to it are refused, and those it was waiting on are hung up.
  void Detach(const NodeContext& node);

  // Messages to and from an isolated node vanish.
  void SetIsolated(const std::string& node, bool isolated);
  bool IsIsolated(const std::string& node) const { return isolated_.contains(node); }

  // Loses this many of every thousand messages.
  void SetLoss(int per_thousand) { loss_per_thousand_ = per_thousand; }

 private:
  struct OpenCall;

  void Deliver(const std::shared_ptr<OpenCall>& call, const std::string& address,
               wire::Request request);
  bool Loses(const std::string& from, const std::string& to);

  SimRuntime& runtime_;
  std::map<std::string, const NodeContext*> nodes_;  // By address.
  std::vector<std::weak_ptr<OpenCall>> calls_;
  std::set<std::string> isolated_;
  int loss_per_thousand_ = 0;
};

}  // namespace rdmad::test
