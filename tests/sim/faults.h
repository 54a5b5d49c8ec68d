#pragma once

#include <set>
#include <string>
#include <vector>

#include "daemon/engine/tuning.h"
#include "tests/sim/sim_cluster.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

// Injects random faults into a cluster, and remembers whom they may fairly fail.
class Faults {
 public:
  Faults(SimCluster& cluster, std::vector<std::string> nodes)
      : cluster_(cluster), nodes_(std::move(nodes)) {}

  // Hurts one node, two, or the whole network.
  void InjectAny();
  void HurtGpu(const std::string& node);  // It must have some.
  void Hurt(const std::string& node);
  void Crash(const std::string& node);

  // Ends every fault, and gives the cluster time to notice. No other may be about to come.
  void Heal();

  // Whether no fault since then has touched that node.
  bool Spared(const std::string& node) const { return !hurt_all_ && !hurt_.contains(node); }

  // What an actor that was made to fail reports.
  static constexpr const char* kActorFailure = "exception: injected";

 private:
  uint64_t Roll(uint64_t sides) { return cluster_.runtime.Random() % sides; }
  const std::string& AnyNode() { return nodes_[Roll(nodes_.size())]; }
  void HurtNetwork();
  void FailAnActor(const std::string& node);

  SimCluster& cluster_;
  const std::vector<std::string> nodes_;
  std::set<std::string> hurt_;
  bool hurt_all_ = false;
  size_t actors_failed_ = 0;
};

}  // namespace rdmad::test
