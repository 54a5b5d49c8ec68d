// The few things besides the RDMA libraries and sysfs in which a modelled host differs from this
// machine: which libraries and device nodes exist, its addresses, its locked-memory limit,
// and whether it has huge pages.

#include <dlfcn.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <deque>
#include <memory>
#include <set>
#include <string_view>

#include "tests/doubles/host.h"

namespace rdmad::doubles {
namespace {

template <typename Function>
Function* Real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

constexpr uint64_t kHugePageBytes = 2 << 20U;

// Huge pages have a lock of their own, since memory is mapped under the doubles' too.
constinit std::recursive_mutex huge_pages_mutex;
std::atomic<bool> has_huge_pages = false;

std::set<uintptr_t>& HugePageStarts() {
  static auto* starts = new std::set<uintptr_t>();
  return *starts;
}

void ForgetHugePages(uintptr_t start, size_t size) {
  if (!has_huge_pages) return;  // A sanitizer maps memory before anything may be allocated.
  const std::scoped_lock lock(huge_pages_mutex);
  auto& starts = HugePageStarts();
  starts.erase(starts.lower_bound(start), starts.lower_bound(start + size));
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

bool IsInHugePages(const void* start, uint64_t size_bytes) {
  const std::scoped_lock lock(huge_pages_mutex);
  auto& starts = HugePageStarts();
  const auto first = reinterpret_cast<uintptr_t>(start);
  const auto count =
      std::distance(starts.lower_bound(first), starts.lower_bound(first + size_bytes));
  return count * kHugePageBytes == size_bytes;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

void* dlopen(const char* file, int mode) {
  const std::string name = file == nullptr ? "" : file;
  if (name != "libibverbs.so.1" && name != "librdmacm.so.1" && name != "libfabric.so.1" &&
      name != "libcuda.so.1" && name != "libcudart.so") {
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
  const long address = syscall(SYS_mmap, start, size, protection, flags, fd, offset);
  if (fd >= 0) ForgetHugePages(address, size);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Whether this machine has huge pages to give makes no difference to the modelled host.
int madvise(void* start, size_t size, int advice) {
  constexpr int kCollapse = 25;
  if (advice != kCollapse) return static_cast<int>(syscall(SYS_madvise, start, size, advice));
  errno = EINVAL;
  if (!CurrentProfile()->huge_pages) return -1;
  syscall(SYS_madvise, start, size, advice);
  const std::scoped_lock lock(huge_pages_mutex);
  auto& starts = HugePageStarts();
  for (size_t at = 0; at < size; at += kHugePageBytes)
    starts.insert(reinterpret_cast<uintptr_t>(start) + at);
  has_huge_pages = true;
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
