#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "daemon/api/node_handle.h"
#include "tests/sim/sim_runtime.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

// Control messages between simulated nodes, with random delays and so in any order.
class SimNetwork final : public Network {
 public:
  explicit SimNetwork(SimRuntime& runtime) : runtime_(runtime) {}

  void Call(const std::string& address, wire::Request request, absl::Duration timeout,
            Reply<wire::Response> reply) override;

  void Attach(const NodeHandle& node) { nodes_[node.config.address] = &node; }

  // As when a process dies: calls to it are refused, and those it was waiting on are hung up.
  void Detach(const NodeHandle& node);

  // Messages to and from an isolated node vanish.
  void SetIsolated(const std::string& node, bool isolated);

  // So do those between these two.
  void Part(const std::string& first, const std::string& second) {
    parted_.insert({{first, second}, {second, first}});
  }
  bool AreParted(const std::string& from, const std::string& to) const {
    return IsIsolated(from) || IsIsolated(to) || parted_.contains({from, to});
  }
  bool IsIsolated(const std::string& node) const { return isolated_.contains(node); }

  // Loses this many of every thousand messages.
  void SetLoss(int per_thousand) { loss_per_thousand_ = per_thousand; }

  void SetLongestDelay(absl::Duration delay) { longest_delay_ = delay; }
  // Adds this to that node's calls, and again to their answers.
  void SetDistance(const std::string& node, absl::Duration delay) { distances_[node] = delay; }
  void Heal();

  uint64_t calls_made() const { return calls_made_; }

  // If set, it sees every answered call, and may change the answer.
  std::function<void(const wire::Request&, wire::Response&)> tamper;

 private:
  static constexpr absl::Duration kUsualDelay = absl::Milliseconds(3);

  struct OpenCall;

  void Deliver(const std::shared_ptr<OpenCall>& call, const std::string& address,
               wire::Request request);
  void Carry(const std::string& caller, Task arrive);
  bool Loses(const std::string& from, const std::string& to);

  SimRuntime& runtime_;
  std::map<std::string, const NodeHandle*> nodes_;  // By address.
  std::vector<std::weak_ptr<OpenCall>> calls_;
  std::set<std::string> isolated_;
  std::set<std::pair<std::string, std::string>> parted_;
  std::map<std::string, absl::Duration> distances_;
  uint64_t calls_made_ = 0;
  int loss_per_thousand_ = 0;
  absl::Duration longest_delay_ = kUsualDelay;
};

}  // namespace rdmad::test
