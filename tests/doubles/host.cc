#include "tests/doubles/host.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

namespace rdmad::doubles {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GidSlot, index, ip, version, prefix, ours)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Nic, name, kind, interface, node, provider, wiring, router, up,
                                   cut, corrupt, loopback, native_read, native_write, dma_buf, mtu,
                                   lid, drops_version, max_mr, mr_failure_after, max_pages,
                                   free_region_bytes, register_seconds_per_gib, max_mr_size,
                                   max_message, bytes_per_second, gids, max_requests, read_depth,
                                   lossless_class, resets, pkeys, service_levels, device_id, max_qp,
                                   timeout_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpu, pci_address, dma_buf, linked, pins, behind_acs, corrupt,
                                   failed, hung, generation, memory_bytes, largest_allocation,
                                   window_bytes, pins_read_only, imports, orders_rdma_writes,
                                   exclusive, mig, driver, taken_bytes, turn_seconds,
                                   pcie_bytes_per_second, device_bytes_per_second)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Profile, name, folder, wire, libraries, memlock, libfabric,
                                   libfabric_cuda, peermem, huge_pages, nics, gpus)

namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};

uint64_t pinned_bytes = 0;

}  // namespace

Ip ParseIp(const std::string& text) {
  Ip ip = {};
  const bool is_ipv4 = text.find(':') == std::string::npos;
  inet_pton(AF_INET6, (is_ipv4 ? "::ffff:" + text : text).c_str(), ip.data());
  return ip;
}

std::string FormatIp(const Ip& ip) {
  std::array<char, INET6_ADDRSTRLEN> text = {};
  return IsIpv4(ip) ? inet_ntop(AF_INET, &ip[kIpv4Prefix.size()], text.data(), text.size())
                    : inet_ntop(AF_INET6, ip.data(), text.data(), text.size());
}

bool IsIpv4(const Ip& ip) { return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), ip.begin()); }

const Nic* Profile::Find(const std::string& nic) const {
  const auto found = std::ranges::find(nics, nic, &Nic::name);
  return found == nics.end() ? nullptr : &*found;
}

std::shared_ptr<const Profile> CurrentProfile() {
  struct Cache {
    std::pair<ino_t, int64_t> stamp;
    std::shared_ptr<const Profile> profile;
  };
  static constinit std::mutex mutex;
  const char* path = std::getenv("MODELLED_HOST");  // NOLINT(concurrency-mt-unsafe)
  struct stat file = {};
  const std::scoped_lock lock(mutex);
  static auto* cache = new Cache();  // Threads may outlive static destructors.
  if (stat(path, &file) == 0 && cache->stamp != std::pair(file.st_ino, file.st_mtim.tv_nsec)) {
    cache->stamp = {file.st_ino, file.st_mtim.tv_nsec};
    cache->profile =
        std::make_shared<Profile>(nlohmann::json::parse(std::ifstream(path)).get<Profile>());
  }
  return cache->profile;
}

Nic CurrentNic(const std::string& name) { return *CurrentProfile()->Find(name); }

std::unique_lock<std::mutex> Lock() {
  static constinit std::mutex mutex;
  return std::unique_lock(mutex);
}

void Note(const std::string& line) {
  const std::string path = CurrentProfile()->folder + "/log";
  const int fd = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  const std::string text = line + "\n";
  if (write(fd, text.data(), text.size()) < 0) std::abort();
  close(fd);
}

int Breach(const std::string& what, int result) {
  Note("breach " + what);
  return result;
}

bool TryToPin(uint64_t size_bytes) {
  const uint64_t limit = CurrentProfile()->memlock;
  if (limit != 0 && pinned_bytes + size_bytes > limit) return false;
  pinned_bytes += size_bytes;
  return true;
}

void Unpin(uint64_t size_bytes) { pinned_bytes -= size_bytes; }

}  // namespace rdmad::doubles
