#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "daemon/gpu/topology.h"
#include "tests/sim/scale/machine.h"
#include "transports/transport.h"

namespace rdmad::test {

// The data network. Each port sends one read at a time at its speed, and receives likewise, both in
// order of arrival. The switches between never block, and buffer whatever must wait.
struct Rails {
  struct Nic {
    Threads* thread = nullptr;  // It hears of completions.
    Timeline::Nanos sending_until = 0;
    Timeline::Nanos receiving_until = 0;
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
  };

  // Adds a node's ports to `nics`. This must outlive the transport.
  std::shared_ptr<Transport> AddNode(Machine& machine);

  Timeline& timeline;
  const Hardware& hardware;
  absl::flat_hash_map<uint64_t, Slice> grants;
  uint64_t grants_made = 0;
  std::deque<Nic> nics;
};

// Each GPU shares a PCIe switch with its own ports.
gpu::PciTopology DescribePcie(const Hardware& hardware);

}  // namespace rdmad::test
