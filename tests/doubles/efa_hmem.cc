// libfabric is the real one, but no package of it is built with CUDA. This stands in front of it,
// and adds what such a build would: the start of CUDA, FI_HMEM in hints, the peer-to-peer option,
// and GPU registrations, which the provider then takes for the host's. All else passes through.

#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "tests/doubles/gpu_space.h"
#include "tests/doubles/host.h"

namespace rdmad::doubles {
namespace {

constexpr uint32_t kFirstWithHmemVariable = FI_VERSION(1, 20);

template <typename Function>
Function* Libfabric(Function* /*ours*/, const char* name, const char* version) {
  static void* const library = dlopen(CurrentProfile()->libfabric.c_str(), RTLD_NOW);
  return reinterpret_cast<Function*>(dlvsym(library, name, version));
}

// The provider allocates on the first GPU as it starts, and the context that this makes stays.
bool StartCuda() {
  const auto profile = CurrentProfile();
  const char* allowed = secure_getenv("FI_HMEM");
  const char* visible = secure_getenv("CUDA_VISIBLE_DEVICES");
  if (!profile->libfabric_cuda || profile->gpus.empty() ||
      std::ranges::count(profile->libraries, "libcudart.so") == 0 ||
      (visible != nullptr && *visible == '\0') ||
      (allowed != nullptr && std::strstr(allowed, "cuda") == nullptr &&
       fi_version() >= kFirstWithHmemVariable)) {
    return false;
  }
  auto* start = reinterpret_cast<int (*)(unsigned)>(dlsym(RTLD_DEFAULT, "cuInit"));
  auto* retain =
      reinterpret_cast<int (*)(void**, int)>(dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxRetain"));
  void* context = nullptr;
  return start != nullptr && start(0) == 0 && retain(&context, 0) == 0;
}

bool HasCuda() {
  static const bool started = StartCuda();
  return started;
}

// Gives an object a table of calls that `change` has edited, and keeps the provider's in `real`.
template <typename Table>
void Intercept(Table*& table, const Table*& real, void (*change)(Table&)) {
  const auto lock = Lock();
  static Table* edited = nullptr;  // All EFA objects of a kind have the same table.
  if (edited == nullptr) {
    real = table;
    edited = static_cast<Table*>(std::memcpy(std::malloc(table->size), table, table->size));
    change(*edited);
  }
  table = edited;
}

const fi_ops_fabric* real_fabric = nullptr;
const fi_ops_domain* real_domain = nullptr;
const fi_ops_mr* real_memory = nullptr;
const fi_ops_ep* real_options = nullptr;
std::atomic<bool> requires_peer_to_peer = false;

int SetOption(fid* endpoint, int level, int option, const void* value, size_t size) {
  if (option != FI_OPT_FI_HMEM_P2P)
    return real_options->setopt(endpoint, level, option, value, size);
  const auto profile = CurrentProfile();
  if (!profile->peermem && !profile->gpus.front().dma_buf) return -FI_EOPNOTSUPP;
  requires_peer_to_peer = *static_cast<const int*>(value) == FI_HMEM_P2P_REQUIRED;
  return 0;
}

int OpenEndpoint(fid_domain* domain, fi_info* info, fid_ep** out, void* context) {
  fi_info plain = *info;
  plain.caps &= ~FI_HMEM;
  const int rc = real_domain->endpoint(domain, &plain, out, context);
  if (rc == 0) Intercept((*out)->ops, real_options, +[](fi_ops_ep& to) { to.setopt = SetOption; });
  return rc;
}

int RegisterOnHost(fid* domain, const void* start, size_t size, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t flags, fid_mr** out, void* context) {
  if (const auto lock = Lock(); FindRange(reinterpret_cast<uintptr_t>(start)) != nullptr &&
                                FindRange(reinterpret_cast<uintptr_t>(start))->physical) {
    return Breach("GPU memory was registered as the host's", -FI_EFAULT);
  }
  return real_memory->reg(domain, start, size, access, offset, key, flags, out, context);
}

int RegisterAnywhere(fid* domain, const fi_mr_attr* request, uint64_t flags, fid_mr** out) {
  if (request->iface != FI_HMEM_CUDA) return real_memory->regattr(domain, request, flags, out);
  if (!requires_peer_to_peer) Breach("the provider could have copied through the host unseen");
  std::array<fi_mr_attr, 2> plain = {*request};  // The library's struct may be the longer.
  plain[0].iface = FI_HMEM_SYSTEM;
  return real_memory->regattr(domain, plain.data(), flags, out);
}

int OpenDomain(fid_fabric* fabric, fi_info* info, fid_domain** out, void* context) {
  fi_info plain = *info;
  plain.caps &= ~FI_HMEM;
  const int rc = real_fabric->domain(fabric, &plain, out, context);
  if (rc != 0 || (info->caps & FI_HMEM) == 0) return rc;
  Intercept((*out)->ops, real_domain, +[](fi_ops_domain& to) { to.endpoint = OpenEndpoint; });
  Intercept((*out)->mr, real_memory, +[](fi_ops_mr& to) {
    to.reg = RegisterOnHost;
    to.regattr = RegisterAnywhere;
  });
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

uint32_t fi_version() { return Libfabric(fi_version, "fi_version", "FABRIC_1.0")(); }

const char* fi_strerror(int error) {
  return Libfabric(fi_strerror, "fi_strerror", "FABRIC_1.0")(error);
}

fi_info* fi_dupinfo(const fi_info* info) {
  return Libfabric(fi_dupinfo, "fi_dupinfo", "FABRIC_1.3")(info);
}

void fi_freeinfo(fi_info* info) { Libfabric(fi_freeinfo, "fi_freeinfo", "FABRIC_1.3")(info); }

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
               const fi_info* hints, fi_info** out) {
  auto* const real = Libfabric(fi_getinfo, "fi_getinfo", "FABRIC_1.3");
  if (!HasCuda() || hints == nullptr || (hints->caps & FI_HMEM) == 0) {
    return real(version, node, service, flags, hints, out);
  }
  if ((hints->domain_attr->mr_mode & FI_MR_HMEM) == 0) return -FI_ENODATA;
  fi_info plain = *hints;
  plain.caps &= ~FI_HMEM;
  const int rc = real(version, node, service, flags, &plain, out);
  for (fi_info* info = *out; rc == 0 && info != nullptr; info = info->next) info->caps |= FI_HMEM;
  return rc;
}

int fi_fabric(fi_fabric_attr* attributes, fid_fabric** out, void* context) {
  const int rc = Libfabric(fi_fabric, "fi_fabric", "FABRIC_1.1")(attributes, out, context);
  if (rc != 0 || !HasCuda() || std::strcmp(attributes->prov_name, "efa") != 0) return rc;
  Intercept((*out)->ops, real_fabric, +[](fi_ops_fabric& to) { to.domain = OpenDomain; });
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
