#include "transports/libfabric/library.h"

#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstring>

#include "common/dynamic_library.h"
#include "common/text.h"
#include "transports/finding.h"

namespace rdmad::libfabric {
namespace {

// Requesting an API version below 1.18 leaves RDMA off on p4d, and below 1.20 leaves dma-buf off.
// The symbol versions that we bind still use 1.17's structs.
constexpr uint32_t kApiVersion = kFirstWithDmaBuf;

// The registration modes that we support. The provider answers with the bits that it needs.
constexpr int kMemoryModes =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;

}  // namespace

absl::StatusOr<std::shared_ptr<const Library>> Library::Load() {
  DynamicLibrary file("libfabric.so.1");
  auto library = std::make_shared<Library>();
  file.Bind(library->version, "fi_version", "FABRIC_1.0");
  file.Bind(library->getinfo, "fi_getinfo", "FABRIC_1.3");
  file.Bind(library->dupinfo, "fi_dupinfo", "FABRIC_1.3");
  file.Bind(library->freeinfo, "fi_freeinfo", "FABRIC_1.3");
  file.Bind(library->fabric, "fi_fabric", "FABRIC_1.1");
  file.Bind(library->strerror, "fi_strerror", "FABRIC_1.0");
  RDMAD_RETURN_IF_ERROR(Diagnose(Problem::kLibfabricMissing, file.status()));
  return library;
}

absl::StatusOr<std::vector<Info>> Library::ListDomains(const std::string& provider,
                                                       bool for_gpus) const {
  const Info hints(dupinfo(nullptr), freeinfo);
  if (hints == nullptr) return Error(-FI_ENOMEM, "fi_dupinfo");
  hints->caps = FI_RMA | FI_READ | FI_REMOTE_READ | (for_gpus ? FI_HMEM : 0);
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->mr_mode = kMemoryModes | (for_gpus ? FI_MR_HMEM : 0);
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->fabric_attr->prov_name = strdup(provider.c_str());
  // "efa-direct" would be listed first, but exists only from 2.1 on, and all nodes must match.
  if (provider == kEfa) hints->fabric_attr->name = strdup(kEfa);

  fi_info* head = nullptr;
  const int rc = getinfo(std::min(version(), kApiVersion), nullptr, nullptr, 0, hints.get(), &head);
  if (rc != 0) {
    return Diagnose(Problem::kLibfabricProviderMissing,
                    Unavailable("%s offers no provider %s with RMA reads (%s)", DescribeRelease(),
                                Quote(provider), Error(rc, "fi_getinfo").message()));
  }
  const Info list(head, freeinfo);
  std::vector<Info> domains;
  for (fi_info* entry = head; entry != nullptr; entry = entry->next) {
    const auto same_domain = [entry](const Info& known) {
      return std::strcmp(known->domain_attr->name, entry->domain_attr->name) == 0;
    };
    if (std::ranges::none_of(domains, same_domain)) domains.emplace_back(list, entry);
  }
  return domains;
}

absl::Status Library::Error(int64_t rc, absl::string_view what) const {
  return Unavailable("%s: %s (error %d)", what, strerror(static_cast<int>(-rc)), -rc);
}

std::string Library::DescribeRelease() const {
  return absl::StrFormat("libfabric %d.%d", FI_MAJOR(version()), FI_MINOR(version()));
}

}  // namespace rdmad::libfabric
