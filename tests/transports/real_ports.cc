#include "tests/transports/real_ports.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "common/environment.h"
#include "common/status.h"
#include "common/units.h"
#include "tests/transports/certificates.h"
#include "transports/discovery/inventory.h"
#include "transports/disk/disk_transport.h"
#include "transports/libfabric/environment.h"
#include "transports/libfabric/libfabric_transport.h"
#include "transports/libfabric/port.h"
#include "transports/tcp/tcp_transport.h"
#include "transports/verbs/verbs_transport.h"

namespace rdmad::test {
namespace {

// Some providers answer a bad read with silence.
constexpr absl::Duration kFabricStallTimeout = absl::Seconds(3);

// So that keys change in the middle of reads, in both directions.
constexpr uint64_t kFewBytesPerKey = 5000;

void IgnoreFailure(const absl::Status& /*cause*/) {}

// Made once, before any thread, since that forks.
struct RdmaTransports {
  std::shared_ptr<Inventory> inventory = std::make_shared<Inventory>(DeviceFilter());
  std::shared_ptr<PinLedger> ledger = std::make_shared<PinLedger>(kGiB);
  std::unique_ptr<Transport> verbs = NewVerbsTransport(inventory, ledger, {});
  std::unique_ptr<Transport> rdma_cm =
      NewVerbsTransport(inventory, ledger, {.prefer_rdma_cm = true});
  std::unique_ptr<Transport> efa =
      NewLibfabricTransport(inventory, ledger, {.stall_timeout = kFabricStallTimeout});
};

// Or the one that RDMAD_TEST_PORT names.
absl::StatusOr<std::shared_ptr<Port>> OpenFirst(Transport& transport) {
  RDMAD_ASSIGN_OR_RETURN(const std::vector<PortInfo> ports, transport.Discover());
  const std::string named = GetVariable("RDMAD_TEST_PORT");
  return transport.Open(named.empty() ? ports.front().name : named, IgnoreFailure);
}

// Has a domain want FI_MR_ENDPOINT, as no packaged provider that runs here does: a region's key is
// wrong until it has been bound to an endpoint and enabled.
void RequireBoundRegions(const libfabric::Domain& domain) {
  constexpr uint64_t kUnbound = 1;
  constexpr uint64_t kDisabled = 2;
  static const fi_ops_mr real = *domain.domain->mr;
  static fi_ops_mr calls = real;
  calls.reg = [](fid* owner, const void* start, size_t size, uint64_t access, uint64_t offset,
                 uint64_t key, uint64_t flags, fid_mr** region, void* context) {
    const int rc = real.reg(owner, start, size, access, offset, key, flags, region, context);
    if (rc != 0) return rc;
    static fi_ops region_calls = {.size = sizeof(fi_ops),
                                  .close = (*region)->fid.ops->close,
                                  .bind =
                                      [](fid* bound, fid* endpoint, uint64_t /*flags*/) {
                                        reinterpret_cast<fid_mr*>(bound)->key ^= kUnbound;
                                        return endpoint->fclass == FI_CLASS_EP ? 0 : -FI_EINVAL;
                                      },
                                  .control =
                                      [](fid* enabled, int /*command*/, void* /*argument*/) {
                                        reinterpret_cast<fid_mr*>(enabled)->key ^= kDisabled;
                                        return 0;
                                      }};
    (*region)->fid.ops = &region_calls;
    (*region)->key ^= kUnbound | kDisabled;
    return 0;
  };
  domain.domain->mr = &calls;
  domain.info->domain_attr->mr_mode |= FI_MR_ENDPOINT;
}

// The real library's tcp provider. It asks for no mode at all, but obeys EFA's if it is given that.
absl::StatusOr<std::shared_ptr<Port>> OpenLibfabricLoopback(const std::string& kind) {
  const bool by_address = kind == "libfabric_addresses";
  [[maybe_unused]] static const auto vetted = libfabric::VetEnvironment("tcp");
  RDMAD_ASSIGN_OR_RETURN(auto library, libfabric::Library::Load());
  testing::Test::RecordProperty("library", library->DescribeRelease());
  RDMAD_ASSIGN_OR_RETURN(const auto domains, library->ListDomains("tcp", /*for_gpus=*/false));
  const auto loopback = std::ranges::find_if(domains, [](const libfabric::Info& info) {
    return std::strcmp(info->domain_attr->name, "lo") == 0;
  });
  if (loopback == domains.end()) return NotFound("the tcp provider lacks the loopback interface");
  if (by_address) {
    // In 1.17 only the old name gets through the layer above the provider.
    (*loopback)->domain_attr->mr_mode = FI_MAJOR(library->version()) == 1
                                            ? libfabric::kBasicMemoryMode
                                            : FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED;
  }
  RDMAD_ASSIGN_OR_RETURN(const auto domain, libfabric::Domain::Open(library, *loopback));
  if (domain->Needs(FI_MR_VIRT_ADDR) != by_address) return Internal("it is in the other mode");
  if (kind == "libfabric_bound") RequireBoundRegions(*domain);
  return libfabric::OpenPort(domain, {{.name = "tcp/lo"}, kFabricStallTimeout},
                             std::make_shared<PinLedger>(kGiB));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Port>> OpenRealPort(const std::string& kind) {
  if (kind == "disk") return OpenFirst(*NewDiskTransport(testing::TempDir() + "rdmad-conformance"));
  if (kind == "tcp" || kind == "tls") {
    static const TlsFiles files = SelfSigned();
    const auto tls = kind == "tls" ? TlsFrom(files, kFewBytesPerKey) : nullptr;
    RDMAD_ASSIGN_OR_RETURN(const auto tcp,
                           NewTcpTransport({.listen = {"127.0.0.1", 0}, .tls = tls}));
    return OpenFirst(*tcp);
  }
  if (!NeedsDevice(kind)) return OpenLibfabricLoopback(kind);
  static const RdmaTransports rdma;
  if (kind == "efa") return OpenFirst(*rdma.efa);
  return OpenFirst(kind == "verbs" ? *rdma.verbs : *rdma.rdma_cm);
}

bool NeedsDevice(const std::string& kind) {
  return kind == "verbs" || kind == "rdma_cm" || kind == "efa";
}

}  // namespace rdmad::test
