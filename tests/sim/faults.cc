#include "tests/sim/faults.h"

#include <array>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "daemon/base/log.h"

namespace rdmad::test {

void Faults::InjectAny() {
  switch (Roll(8)) {
    case 0:
    case 1:
      return HurtNetwork();
    case 2: {
      const std::string& first = AnyNode();
      const std::string& second = AnyNode();
      LogInfo("fault: %s and %s are parted", first, second);
      hurt_.insert({first, second});
      if (first != second) cluster_.network.Part(first, second);
      return;
    }
    default:
      return Hurt(AnyNode());
  }
}

void Faults::Hurt(const std::string& node) {
  const uint64_t kind = Roll(7);
  LogInfo("fault: of kind %d on %s", kind, node);
  hurt_.insert(node);
  switch (kind) {
    case 0:
      return cluster_.Launch(node);
    case 1:
      return cluster_.Crash(node);
    case 2:
      return cluster_.network.SetIsolated(node, true);
    case 3:
      return FailAnActor(node);
    case 4:
      for (SimWire* wire : {&cluster_.fast, &cluster_.slow}) wire->corrupting_nodes.insert(node);
      return;
    default:  // Reads from it, or to it, take seconds.
      for (SimWire* wire : {&cluster_.fast, &cluster_.slow}) {
        (kind == 5 ? wire->slow_senders : wire->slow_receivers)[node] = absl::Seconds(1 + Roll(40));
      }
  }
}

// Another process may fill a GPU at any time, and that is no excuse for a pull to fail.
void Faults::HurtGpu(const std::string& node) {
  const SimGpus& gpus = cluster_.gpus.at(node);
  SimGpu& gpu = *gpus[Roll(gpus.size())];
  if (Roll(3) == 0) {
    LogInfo("fault: %s fails", gpu.info.uuid);
    hurt_.insert(node);
    gpu.failed = true;
  } else {
    gpu.taken_bytes = gpu.info.memory_bytes - Roll(gpu.info.memory_bytes / 4);
    LogInfo("fault: %d bytes of %s are taken", gpu.taken_bytes, gpu.info.uuid);
  }
}

void Faults::Crash(const std::string& node) {
  LogInfo("fault: %s crashes", node);
  hurt_.insert(node);
  cluster_.Crash(node);
}

void Faults::HurtNetwork() {
  const uint64_t kind = Roll(7);
  LogInfo("fault: of kind %d on the network", kind);
  hurt_all_ = true;
  switch (kind) {
    case 0:
      return cluster_.network.SetLoss(50);
    case 1:
      return cluster_.network.SetLongestDelay(absl::Milliseconds(Roll(1000)));
    case 2:
      cluster_.fast.cut_ports.insert(absl::StrCat("fast", Roll(2)));
      return;
    case 3:
    case 4:
      (kind == 3 ? cluster_.fast : cluster_.slow).cut = true;
      return;
    default:
      ++(kind == 5 ? cluster_.fast : cluster_.slow).reads_to_flip;
  }
}

void Faults::FailAnActor(const std::string& node) {
  // Beyond its restart budget, a daemon is meant to exit.
  if (!cluster_.IsRunning(node) || ++actors_failed_ >= Supervisor::kMaxRestarts) return;
  const NodeHandle& context = cluster_.node(node);
  const std::array actors = {context.catalog.mailbox(), context.catalog_host.mailbox(),
                             context.committer.mailbox(), context.planner.mailbox(),
                             context.piece_server.mailbox()};
  actors[Roll(actors.size())]->Post([] { throw std::runtime_error("injected"); });
}

void Faults::Heal() {
  LogInfo("healing");
  cluster_.network.Heal();
  cluster_.fast.Heal();
  cluster_.slow.Heal();
  for (const auto& [node, gpus] : cluster_.gpus) {
    for (const std::shared_ptr<SimGpu>& gpu : gpus) {
      gpu->failed = false;
      gpu->taken_bytes = 0;
    }
  }
  for (const std::string& node : nodes_) {
    if (!cluster_.IsRunning(node)) cluster_.Launch(node);
  }
  hurt_.clear();
  hurt_all_ = false;
  cluster_.runtime.RunFor(kLeaseLifetime + absl::Seconds(3));
  if (hurt_all_ || !hurt_.empty()) {
    throw std::logic_error("the harness: a fault came while healing");
  }
}

}  // namespace rdmad::test
