#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "tests/sim/sim_network.h"
#include "tests/sim/sim_runtime.h"
#include "transports/transport.h"

namespace rdmad::test {

// The wire of one simulated transport, which all its nodes share, and its faults. Reads finish in
// any order, and take the bytes that are there when they finish, as DMA would.
struct SimWire {
  SimWire(SimRuntime& sim, std::string transport_name, int ports_of_node = 1)
      : runtime(sim), name(std::move(transport_name)), ports(ports_of_node) {}

  // Ends the faults. Reads that are under way are then soon over.
  void Heal();

  SimRuntime& runtime;
  const SimNetwork* network = nullptr;  // Its partitions also cut this wire.
  const std::string name;
  int ports;  // On each node that starts, named as the wire is, with a number.

  absl::Duration longest_read = absl::Milliseconds(2);
  bool scribbles = false;     // As it may on a NIC, a read that fails still writes something.
  bool fills_cache = false;   // As TCP does.
  bool reaches_gpus = false;  // As RDMA does, with GPUDirect.
  uint64_t registrable_bytes = UINT64_MAX;  // NICs have no room for the rest of a host segment.
  int registrations_to_throw = 0;   // This many fail on their worker, through no fault of a port.
  bool cut = false;                 // Reads between nodes fail.
  std::set<std::string> cut_ports;  // Only those through these ports do.
  int reads_to_flip = 0;            // This many reads of weights each get one bit wrong.
  int flipped = 0;                  // How many have.
  std::set<std::string> corrupting_nodes;  // Every read from these does, probes too.
  std::set<std::string> damaged_memory;    // The weights that these offer are changed in place.
  std::map<std::string, absl::Duration> slow_senders, slow_receivers;  // The longest read of each.

  // Where the reads that are under way will write, by first byte. Wires of one cluster share it.
  std::shared_ptr<std::multimap<const std::byte*, uint64_t>> reads =
      std::make_shared<std::multimap<const std::byte*, uint64_t>>();
  int overlapping_reads = 0;

  uint64_t bytes_read = 0;
  uint64_t bytes_from_gpus = 0;
  uint64_t bytes_to_gpus = 0;
  std::map<std::string, uint64_t> bytes_by_port;

  std::map<uint64_t, std::weak_ptr<const Slice>> grants;
  uint64_t grants_made = 0;
};

// A node's ports on `wire`, which must outlive it.
std::shared_ptr<Transport> NewSimTransport(SimWire& wire, std::string node = {});

}  // namespace rdmad::test
