#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/api/node.h"
#include "tests/sim/scale/machine.h"
#include "tests/sim/scale/rails.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

// The real actors of many nodes, on simulated machines that never fail. Node 0 hosts the catalog.
// This is also their control network, which has a latency and costs its callers time.
class Datacentre final : public Network {
 public:
  // What one node has done since the last TakeUsage.
  struct Usage : Machine::Usage {
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
    uint64_t port_bytes = 0;  // Of its busiest, in one direction.
  };

  Datacentre(const Hardware& hardware, int nodes);
  ~Datacentre() override;

  const Hardware& hardware() const { return hardware_; }
  Timeline& timeline() { return timeline_; }
  const NodeHandle& node(int index) const { return contexts_[index]; }

  // Has a node use the planner and the documents of one that would hold the same in them. It is
  // only so that hundreds fit in one process: a steady step finds its plans cached either way.
  void SharePlans(int node, int twin);

  Usage TakeUsage(int node);

  void Call(const std::string& address, wire::Request request, absl::Duration timeout,
            Reply<wire::Response> reply) override;

 private:
  const Hardware hardware_;
  Timeline timeline_;
  std::deque<Machine> machines_;
  Rails rails_{timeline_, hardware_};
  std::deque<NodeHandle> contexts_;
  absl::flat_hash_map<std::string, const NodeHandle*> by_address_;
  std::vector<std::unique_ptr<Node>> nodes_;
};

}  // namespace rdmad::test
