#pragma once

// A modelled host. This library is preloaded into real programs, and stands in for libibverbs,
// librdmacm and libcuda where they are loaded; efa.h has the rest. MODELLED_HOST names the profile,
// which hosts.py writes, and may rewrite at any time. The doubles are stricter than hardware:
// whatever a real stack might forgive, or fail at later, is a breach, and a breach fails the test.

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace rdmad::doubles {

using Ip = std::array<uint8_t, 16>;  // IPv4 is mapped into IPv6, as in a GID.

Ip ParseIp(const std::string& text);
std::string FormatIp(const Ip& ip);
bool IsIpv4(const Ip& ip);

struct GidSlot {
  int index = 0;
  std::string ip;
  int version = 2;
  int prefix = 24;
  bool ours = true;  // Its address is in this network namespace.
};

// tests/doubles/hosts.py says what each field means.
struct Nic {
  std::string name, kind, interface, node, provider, wiring, router;
  bool up = true, cut = false, corrupt = false, loopback = true;
  bool native_read = true, native_write = true, dma_buf = true;
  int mtu = 0, lid = 0, drops_version = 0, max_mr = 0, mr_failure_after = 0;
  double register_seconds_per_gib = 0;
  uint64_t max_pages = 0, free_region_bytes = 0, max_mr_size = 0, max_message = 0,
           bytes_per_second = 0;
  int device_id = 0, max_qp = 0, timeout_ms = 0;
  std::vector<GidSlot> gids;
  int max_requests = 0, read_depth = 0, lossless_class = -1, resets = 0;
  std::vector<int> pkeys, service_levels;
};

struct Gpu {
  std::string pci_address;
  bool dma_buf = true, linked = true, pins = true, pins_read_only = true, imports = true;
  bool orders_rdma_writes = false, exclusive = false, mig = false;
  bool behind_acs = false, corrupt = false, failed = false, hung = false;
  int generation = 0, driver = 0;
  uint64_t memory_bytes = 0, largest_allocation = 0, window_bytes = 0, taken_bytes = 0;
  double turn_seconds = 0, pcie_bytes_per_second = 0, device_bytes_per_second = 0;
};

struct Profile {
  std::string name, folder, wire, libfabric;
  std::vector<std::string> libraries;
  uint64_t memlock = 0;  // Zero for no limit.
  bool libfabric_cuda = true, peermem = false;
  bool huge_pages = true;
  std::vector<Nic> nics;
  std::vector<Gpu> gpus;

  const Nic* Find(const std::string& nic) const;
};

// As the file is now.
std::shared_ptr<const Profile> CurrentProfile();
Nic CurrentNic(const std::string& name);

// Guards all the doubles' state. Never held while waiting for a thread or for a peer.
// Make shared state under a lock that is constinit: the doubles are not instrumented, so TSan
// sees their locks, but not the guard of a local static.
std::unique_lock<std::mutex> Lock();

// Adds a line to the host's log, for tests to read.
void Note(const std::string& line);

// Returns `result`, having logged a breach.
int Breach(const std::string& what, int result = 0);

// Whether the program has asked for huge pages for all of that memory, and been given them.
bool IsInHugePages(const void* start, uint64_t size_bytes);

// Charges RLIMIT_MEMLOCK, as the kernel does for each registration and queue. Under the lock.
bool TryToPin(uint64_t size_bytes);
void Unpin(uint64_t size_bytes);

}  // namespace rdmad::doubles
