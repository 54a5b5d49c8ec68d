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

#include "absl/strings/str_split.h"
#include "common/unique_fd.h"

namespace rdmad {
namespace {

uint64_t MachineBytes() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

// A limit on any ancestor binds too.
uint64_t LowestLimit(const std::string& mount, const std::string& group, const char* file) {
  uint64_t lowest = UINT64_MAX;
  for (std::filesystem::path folder = group;; folder = folder.parent_path()) {
    uint64_t limit = 0;
    if (std::ifstream(mount + (folder / file).string()) >> limit) lowest = std::min(lowest, limit);
    if (!folder.has_relative_path()) return lowest;
  }
}

std::optional<std::string> SourceAddressTowards(const HostPort& destination, bool ipv4_only) {
  for (const SocketAddress& address : Resolve(destination).value_or(std::vector<SocketAddress>())) {
    if (ipv4_only && address.storage.ss_family != AF_INET) continue;
    const UniqueFd route(socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    SocketAddress source;
    if (connect(route.get(), address.get(), address.size) == 0 &&
        getsockname(route.get(), source.get(), &source.size) == 0 && !source.IsLoopback()) {
      return source.ToHostPort().host;
    }
  }
  return std::nullopt;
}

std::optional<std::string> FirstInterfaceAddress() {
  ifaddrs* head = nullptr;
  if (getifaddrs(&head) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(head, freeifaddrs);
  for (const ifaddrs* entry = head; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET ||
        (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) {
      continue;
    }
    SocketAddress address;
    std::memcpy(&address.storage, entry->ifa_addr, sizeof(sockaddr_in));
    return address.ToHostPort().host;
  }
  return std::nullopt;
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

std::string GuessOwnAddress(const std::optional<HostPort>& catalog, bool ipv4_only) {
  std::optional<std::string> address =
      catalog ? SourceAddressTowards(*catalog, ipv4_only) : std::nullopt;
  if (!address) address = SourceAddressTowards({HostName(), 1}, /*ipv4_only=*/true);
  if (!address) address = FirstInterfaceAddress();
  return address.value_or("127.0.0.1");
}

}  // namespace rdmad
