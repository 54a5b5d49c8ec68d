// libfabric: discovery, domains and memory.

#include <pthread.h>
#include <rdma/fi_errno.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tests/doubles/efa.h"

namespace rdmad::doubles {
namespace {

constexpr uint32_t kFirstWithOptions = FI_VERSION(1, 18);
constexpr int kEfaMemoryMode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;

struct Region : fid_mr {
  EfaDomain* domain = nullptr;
  Regions::Region range;
  bool bound = false;
};

[[noreturn]] void Abort(const char* why) {
  std::ignore = std::fprintf(stderr, "Libfabric EFA provider: %s\n", why);
  std::abort();
}

// NOLINTBEGIN(concurrency-mt-unsafe)
void CheckEnvironment(const Profile& profile) {
  for (const char* name : {"FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT", "FI_EFA_RX_IOV_LIMIT"}) {
    if (std::getenv(name) != nullptr) Abort("a deprecated variable is set");
  }
  const char* rdma = std::getenv("FI_EFA_USE_DEVICE_RDMA");
  for (const Nic& nic : profile.nics) {
    if (rdma != nullptr && std::string(rdma) == "1" && !nic.native_read) {
      Abort("FI_EFA_USE_DEVICE_RDMA=1 was set, but the device has no RDMA read");
    }
  }
}
// NOLINTEND(concurrency-mt-unsafe)

int RequiredMemoryMode(const Profile& profile) {
  return profile.offset_addressing ? FI_MR_ENDPOINT | FI_MR_ALLOCATED : kEfaMemoryMode;
}

int CloseRegion(fid* closed) {
  const auto lock = Lock();
  const std::unique_ptr<Region> region(reinterpret_cast<Region*>(closed));
  region->domain->regions.Remove(region->key);
  return 0;
}

int BindRegion(fid* bound, fid* /*endpoint*/, uint64_t /*flags*/) {
  reinterpret_cast<Region*>(bound)->bound = true;
  return 0;
}

int EnableRegion(fid* enabled, int /*command*/, void* /*argument*/) {
  auto& region = *reinterpret_cast<Region*>(enabled);
  if (!region.bound) return Breach("a region was enabled before it was bound", -FI_EINVAL);
  const Nic nic = CurrentNic(region.domain->nic);
  const auto lock = Lock();
  region.domain->regions.Remove(region.key);
  return -region.domain->regions.Add(nic, region.key, region.range);
}

int AddRegion(fid* owner, const void* start, size_t size, uint64_t access, uint64_t wanted_key,
              uint64_t dma_buf, fid_mr** out) {
  static fi_ops operations = {.close = CloseRegion, .bind = BindRegion, .control = EnableRegion};
  auto& domain = *reinterpret_cast<EfaDomain*>(owner);
  const Nic nic = CurrentNic(domain.nic);
  if ((access & FI_REMOTE_WRITE) != 0 && !nic.native_write) return -FI_EOPNOTSUPP;
  const auto needs = [&](int bit) { return (domain.memory_mode & bit) != 0; };
  if (!needs(FI_MR_PROV_KEY) && wanted_key > UINT32_MAX)
    return Breach("too wide a key", -FI_EKEYREJECTED);

  auto region = std::make_unique<Region>(Region{{{.ops = &operations}}, &domain});
  region->key = needs(FI_MR_PROV_KEY) ? Random(UINT32_MAX) : wanted_key;
  region->mem_desc = &region->key;
  region->range = {.data = static_cast<char*>(const_cast<void*>(start)),
                   .base = needs(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(start) : 0,
                   .size_bytes = size,
                   .remote_read = (access & FI_REMOTE_READ) != 0,
                   .sink = (access & FI_READ) != 0,
                   .dma_buf = dma_buf};
  Regions::Region for_now = region->range;
  for_now.remote_read = for_now.remote_read && !needs(FI_MR_ENDPOINT);
  const auto lock = Lock();
  if (const int error = domain.regions.Add(nic, region->key, for_now); error != 0) return -error;
  *out = region.release();
  return 0;
}

int Register(fid* owner, const void* start, size_t size, uint64_t access, uint64_t /*offset*/,
             uint64_t wanted_key, uint64_t /*flags*/, fid_mr** out, void* /*context*/) {
  if (const auto lock = Lock(); FindRange(reinterpret_cast<uintptr_t>(start)) != nullptr) {
    return Breach("GPU memory was registered as the host's", -FI_EFAULT);
  }
  return AddRegion(owner, start, size, access, wanted_key, /*dma_buf=*/0, out);
}

int RegisterOnGpu(fid* owner, const fi_mr_attr* request, uint64_t flags, fid_mr** out) {
  struct DmaBuf {
    int fd;
    uint64_t offset;
    size_t size;
    char* base;
  };
  const auto& domain = *reinterpret_cast<EfaDomain*>(owner);
  if (request->iface != FI_HMEM_CUDA || (domain.memory_mode & FI_MR_HMEM) == 0) {
    return Breach("GPU memory in a domain without FI_HMEM", -FI_ENOSYS);
  }
  if (!domain.requires_peer_to_peer)
    Breach("the provider could have copied through the host unseen");
  if (flags == 0) {
    return AddRegion(owner, request->mr_iov->iov_base, request->mr_iov->iov_len, request->access,
                     request->requested_key, /*dma_buf=*/0, out);
  }
  if (flags != 1ULL << 40U || !domain.has_dma_buf) return Breach("an unknown flag", -FI_EBADFLAGS);
  const auto& [fd, offset, size, base] = *reinterpret_cast<const DmaBuf*>(request->mr_iov);
  if (!DmaBufCovers(fd, offset, reinterpret_cast<uintptr_t>(base) + offset, size)) {
    return Breach("a registration that its dma-buf does not cover", -FI_EINVAL);
  }
  return AddRegion(owner, base + offset, size, request->access, request->requested_key,
                   IdOfDmaBuf(fd), out);
}

int CloseDomain(fid* closed) {
  const auto lock = Lock();
  const auto* domain = reinterpret_cast<EfaDomain*>(closed);
  if (domain->children != 0 || !domain->regions.empty())
    return Breach("a domain in use was closed", -FI_EBUSY);
  delete domain;
  return 0;
}

int OpenDomain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** out, void* /*context*/) {
  static std::once_flag first;
  std::call_once(first, [] {
    pthread_atfork([] { Breach("a fork after a NIC was opened"), Abort("fork is not safe"); },
                   nullptr, nullptr);
  });
  static fi_ops operations = {.close = CloseDomain};
  static fi_ops_mr memory = {.reg = Register, .regattr = RegisterOnGpu};
  static fi_ops_domain children = [] {
    fi_ops_domain made = {};
    AddEndpointOperations(made);
    return made;
  }();
  const std::string name = info->domain_attr->name;
  const Nic nic = CurrentNic(name.substr(0, name.rfind("-rdm")));
  const bool recent = info->fabric_attr->api_version >= kFirstWithOptions;
  Note("fi_domain " + nic.name);
  *out = new EfaDomain{{.fid = {.ops = &operations}, .ops = &children, .mr = &memory},
                       nic.name,
                       info->domain_attr->mr_mode,
                       /*native_read=*/nic.native_read && (recent || nic.native_write),
                       recent,
                       /*has_dma_buf=*/info->fabric_attr->api_version >= FI_VERSION(1, 20)};
  return 0;
}

int CloseFabric(fid* closed) {
  delete reinterpret_cast<fid_fabric*>(closed);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

uint32_t fi_version() {
  return FI_VERSION(CurrentProfile()->libfabric_major, CurrentProfile()->libfabric_minor);
}

const char* fi_strerror(int error) {
  return strerrordesc_np(error < FI_ERRNO_OFFSET ? error : EIO);
}

fi_info* fi_dupinfo(const fi_info* original) {
  if (original != nullptr) Abort("the double copies no fi_info");
  return new fi_info{.tx_attr = new fi_tx_attr(),
                     .rx_attr = new fi_rx_attr(),
                     .ep_attr = new fi_ep_attr(),
                     .domain_attr = new fi_domain_attr(),
                     .fabric_attr = new fi_fabric_attr()};
}

void fi_freeinfo(fi_info* info) {
  while (info != nullptr) {
    for (char* text :
         {info->domain_attr->name, info->fabric_attr->name, info->fabric_attr->prov_name})
      std::free(text);
    delete info->tx_attr;
    delete info->rx_attr;
    delete info->ep_attr;
    delete info->domain_attr;
    delete info->fabric_attr;
    delete std::exchange(info, info->next);
  }
}

int fi_getinfo(uint32_t version, const char* /*node*/, const char* /*service*/, uint64_t /*flags*/,
               const fi_info* hints, fi_info** out) {
  const auto profile = CurrentProfile();
  if (version > fi_version()) return Breach("a later API than the library's", -FI_ENOSYS);
  const bool for_gpus = (hints->caps & FI_HMEM) != 0;
  if (for_gpus && (profile->gpus.empty() || !profile->libfabric_cuda)) return -FI_ENODATA;
  const int mode = RequiredMemoryMode(*profile) | (for_gpus ? FI_MR_HMEM : 0);
  if (!profile->efa_provider || std::strcmp(hints->fabric_attr->prov_name, "efa") != 0 ||
      hints->ep_attr->type != FI_EP_RDM || (hints->domain_attr->mr_mode & mode) != mode) {
    return -FI_ENODATA;
  }
  CheckEnvironment(*profile);
  if (hints->fabric_attr->name == nullptr) Breach("efa-direct would have been listed first");
  *out = nullptr;
  for (const Nic& nic : profile->nics) {
    if (nic.kind != "efa") continue;
    fi_info* info = fi_dupinfo(nullptr);
    info->next = std::exchange(*out, info);
    info->caps = hints->caps;
    info->ep_attr->max_msg_size = nic.max_message;
    *info->domain_attr = {
        .name = strdup((nic.name + "-rdm").c_str()), .mr_mode = mode, .mr_key_size = 4};
    *info->fabric_attr = {
        .name = strdup("efa"), .prov_name = strdup("efa"), .api_version = version};
  }
  return *out == nullptr ? -FI_ENODATA : 0;
}

int fi_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** out, void* /*context*/) {
  static fi_ops operations = {.close = CloseFabric};
  static fi_ops_fabric children = {.domain = OpenDomain, .eq_open = OpenEventQueue};
  *out = new fid_fabric{.fid = {.ops = &operations}, .ops = &children};
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
