// The few things besides the RDMA libraries and sysfs in which a modelled host differs from this
// machine: which libraries and device nodes exist, its addresses, and its locked-memory limit.

#include <dlfcn.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <deque>
#include <memory>
#include <string_view>

#include "tests/doubles/host.h"

namespace rdmad::doubles {
namespace {

template <typename Function>
Function* Real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

struct Interface {
  ifaddrs entry = {};
  std::string name;
  sockaddr_in6 address = {};
  sockaddr_in6 mask = {};
};

struct InterfaceList {
  ifaddrs head = {};  // First, so that freeifaddrs finds the list. It has no address.
  std::deque<Interface>* interfaces = nullptr;
  char no_name = '\0';
};

void Fill(sockaddr_in6& into, const Ip& ip, bool ipv4) {
  into.sin6_family = ipv4 ? AF_INET : AF_INET6;
  if (ipv4) {
    std::memcpy(&reinterpret_cast<sockaddr_in&>(into).sin_addr, &ip[12], 4);
  } else {
    std::memcpy(&into.sin6_addr, ip.data(), ip.size());
  }
}

void Describe(Interface& interface, const Nic& nic, const GidSlot& slot) {
  const Ip ip = ParseIp(slot.ip);
  Ip mask = {};
  for (int bit = 0; bit < slot.prefix + (IsIpv4(ip) ? 96 : 0); ++bit) {
    mask.at(bit / 8) |= 0x80U >> static_cast<unsigned>(bit % 8);
  }
  interface.name = nic.interface;
  Fill(interface.address, ip, IsIpv4(ip));
  Fill(interface.mask, mask, IsIpv4(ip));
  interface.entry = {.ifa_name = interface.name.data(),
                     .ifa_addr = reinterpret_cast<sockaddr*>(&interface.address),
                     .ifa_netmask = reinterpret_cast<sockaddr*>(&interface.mask)};
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

void* dlopen(const char* file, int mode) {
  const std::string name = file == nullptr ? "" : file;
  if (name != "libibverbs.so.1" && name != "librdmacm.so.1" && name != "libfabric.so.1" &&
      name != "libcuda.so.1") {
    return Real(dlopen, "dlopen")(file, mode);
  }
  Note("dlopen " + name);
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&CurrentNic), &self);
  const bool installed = std::ranges::count(CurrentProfile()->libraries, name) > 0;
  return Real(dlopen, "dlopen")(installed ? self.dli_fname : ("/not-installed/" + name).c_str(),
                                mode);
}

int access(const char* path, int mode) {
  constexpr std::string_view kPrefix = "/dev/infiniband/uverbs";
  if (!std::string_view(path).starts_with(kPrefix)) return Real(access, "access")(path, mode);
  const std::string node = CurrentProfile()->nics.at(std::stoul(path + kPrefix.size())).node;
  errno = node == "missing" ? ENOENT : EACCES;
  return node == "present" ? 0 : -1;
}

int getifaddrs(ifaddrs** out) {
  auto* list = std::make_unique<InterfaceList>().release();
  list->interfaces = std::make_unique<std::deque<Interface>>().release();
  ifaddrs* last = *out = &list->head;
  last->ifa_name = &list->no_name;
  const auto profile = CurrentProfile();
  for (const Nic& nic : profile->nics) {
    for (const GidSlot& slot : nic.gids) {
      if (!slot.ours || nic.interface.empty()) continue;
      Describe(list->interfaces->emplace_back(), nic, slot);
      last = last->ifa_next = &list->interfaces->back().entry;
    }
  }
  return 0;
}

void freeifaddrs(ifaddrs* head) {
  const auto* list = reinterpret_cast<InterfaceList*>(head);
  delete list->interfaces;
  delete list;
}

int getrlimit(__rlimit_resource_t resource, rlimit* limit) {
  if (resource != RLIMIT_MEMLOCK) return Real(getrlimit, "getrlimit")(resource, limit);
  const uint64_t memlock = CurrentProfile()->memlock;
  limit->rlim_cur = limit->rlim_max = memlock == 0 ? RLIM_INFINITY : memlock;
  return 0;
}

void* mmap(void* start, size_t size, int protection, int flags, int fd, off_t offset) {
  if ((flags & MAP_LOCKED) != 0 && size > CurrentProfile()->memlock) {
    errno = EAGAIN;
    return MAP_FAILED;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(syscall(SYS_mmap, start, size, protection, flags, fd, offset));
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
