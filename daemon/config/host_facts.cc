#include "daemon/config/host_facts.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/unique_fd.h"

namespace rdmad::config {
namespace {

uint64_t MachineBytes() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

// The lowest limit of `group` and its ancestors, since all of them apply.
uint64_t LowestLimit(const std::string& mount, const std::string& group, const char* file) {
  uint64_t lowest = UINT64_MAX;
  for (std::filesystem::path folder = group;; folder = folder.parent_path()) {
    uint64_t limit = 0;
    if (std::ifstream(mount + (folder / file).string()) >> limit) lowest = std::min(lowest, limit);
    if (!folder.has_relative_path()) return lowest;
  }
}

// A link-local IPv6 address means nothing on another host without the name of an interface there.
bool IsOfUseToPeers(const SocketAddress& address) {
  return !address.IsLoopback() && !absl::StrContains(address.ToHostPort().host, '%');
}

std::optional<std::string> SourceHostTowards(const HostPort& destination) {
  for (const SocketAddress& address : Resolve(destination).value_or(std::vector<SocketAddress>())) {
    const UniqueFd route(socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    SocketAddress source;
    if (connect(route.get(), address.get(), address.size) == 0 &&
        getsockname(route.get(), source.get(), &source.size) == 0 && IsOfUseToPeers(source)) {
      return source.ToHostPort().host;
    }
  }
  return std::nullopt;
}

std::vector<std::string> ListInterfaceHosts() {
  ifaddrs* head = nullptr;
  if (getifaddrs(&head) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(head, freeifaddrs);
  std::vector<std::string> hosts;
  for (const ifaddrs* entry = head; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    SocketAddress address;
    address.size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&address.storage, entry->ifa_addr, address.size);
    if (IsOfUseToPeers(address)) hosts.push_back(address.ToHostPort().host);
  }
  return hosts;
}

}  // namespace

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  return gethostname(name.data(), name.size()) == 0 && name[0] != '\0' ? name.data() : "localhost";
}

std::optional<uint64_t> GroupLimitBytes() {
  uint64_t limit = UINT64_MAX;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      limit = std::min(limit, LowestLimit("/sys/fs/cgroup", fields[2], "memory.max"));
    } else if (fields[1] == "memory") {
      limit =
          std::min(limit, LowestLimit("/sys/fs/cgroup/memory", fields[2], "memory.limit_in_bytes"));
    }
  }
  return limit < MachineBytes() ? std::optional(limit) : std::nullopt;
}

uint64_t MemoryLimitBytes() { return GroupLimitBytes().value_or(MachineBytes()); }

rpc::OwnAddresses FindOwnAddresses(uint16_t port, const std::vector<HostPort>& catalog,
                                   const std::vector<std::string>& peers) {
  rpc::OwnAddresses own;
  const auto add = [port](std::vector<std::string>& list, const std::string& host) {
    list.push_back(HostPort{host, port}.ToString());
  };
  for (const HostPort& member : catalog) {
    if (const auto source = SourceHostTowards(member)) add(own.routed, *source);
  }
  for (const std::string& text : peers) {
    const absl::StatusOr<HostPort> peer = HostPort::Parse(text);
    const auto source = peer.ok() ? SourceHostTowards(*peer) : std::nullopt;
    // An address that both nodes have, as with Docker's bridge, says nothing of the way between
    // them.
    if (source && *source != peer->host) add(own.routed, *source);
  }
  for (const std::string& host : ListInterfaceHosts()) add(own.all, host);
  if (own.all.empty()) add(own.all, "127.0.0.1");
  return own;
}

std::string GuessOwnAddress(uint16_t port, std::vector<HostPort> catalog) {
  catalog.push_back({HostName(), port});
  for (const HostPort& destination : catalog) {
    if (const auto source = SourceHostTowards(destination))
      return HostPort{*source, port}.ToString();
  }
  return FindOwnAddresses(port, {}, {}).all.front();
}

}  // namespace rdmad::config
