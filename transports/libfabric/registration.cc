#include "transports/libfabric/registration.h"

#include <rdma/fi_errno.h>

#include <array>
#include <utility>

#include "common/random.h"
#include "common/status.h"

namespace rdmad::libfabric {
namespace {

constexpr int kKeyTries = 8;

// Peers never write.
constexpr uint64_t kAccess = FI_READ | FI_REMOTE_READ;

// FI_MR_DMABUF and struct fi_mr_dmabuf, which the oldest headers that we build with lack.
constexpr uint64_t kDmaBufFlag = 1ULL << 40U;
struct DmaBufRange {
  int fd;
  uint64_t offset;
  size_t length;
  void* base_address;
};

// Where the key is ours to choose, it must not be guessable.
uint64_t NewKey(const Domain& domain) {
  if (domain.Needs(FI_MR_PROV_KEY)) return 0;
  const size_t key_bytes = domain.info->domain_attr->mr_key_size;
  return key_bytes >= sizeof(uint64_t) ? SecureRandom()
                                       : SecureRandom() % (1ULL << (8 * key_bytes));
}

int RegisterOnGpu(const Domain& domain, const Slice& range, int dma_buf, fid_mr** region) {
  const Segment& segment = *range.segment;
  const iovec by_address = {range.data(), range.size_bytes};
  const DmaBufRange by_descriptor = {dma_buf, range.offset_bytes, range.size_bytes, segment.data()};
  struct {
    fi_mr_attr known;
    // Zeros for fields that a newer library has and our header lacks.
    std::array<uint64_t, 8> later;
  } attributes = {};
  fi_mr_attr& request = attributes.known;
  request.mr_iov = dma_buf >= 0 ? reinterpret_cast<const iovec*>(&by_descriptor) : &by_address;
  request.iov_count = 1;
  request.access = kAccess;
  request.requested_key = NewKey(domain);
  request.iface = FI_HMEM_CUDA;
  request.device.cuda = segment.gpu()->info().ordinal;
  const std::shared_ptr<void> entered = segment.gpu()->context().Enter();
  return fi_mr_regattr(domain.domain.get(), &request, dma_buf >= 0 ? kDmaBufFlag : 0, region);
}

}  // namespace

absl::StatusOr<MemoryRegion> RegisterRange(const std::shared_ptr<Endpoint>& serving,
                                           const Slice& range, std::optional<GpuDirect> method) {
  const Domain& domain = serving->domain();
  int dma_buf = -1;
  if (method) RDMAD_RETURN_IF_ERROR(serving->CheckReachesGpus());
  if (method == GpuDirect::kDmaBuf) {
    if (domain.library->version() < kFirstWithDmaBuf) return Unavailable("it needs libfabric 1.20");
    RDMAD_ASSIGN_OR_RETURN(dma_buf, range.segment->gpu_memory().DmaBuf());
  }

  fid_mr* region = nullptr;
  int rc = -FI_ENOKEY;
  for (int tries = 0; rc == -FI_ENOKEY && tries < kKeyTries; ++tries) {
    rc = method ? RegisterOnGpu(domain, range, dma_buf, &region)
                : fi_mr_reg(domain.domain.get(), range.data(), range.size_bytes, kAccess,
                            /*offset=*/0, NewKey(domain), 0, &region, nullptr);
  }
  if (rc != 0) return RegistrationError(-rc, method ? "fi_mr_regattr" : "fi_mr_reg");
  // A region can outlive its port, so it keeps the endpoint's queue pair only if it is bound to it.
  std::shared_ptr<const void> parent = serving->shared_domain();
  if (domain.Needs(FI_MR_ENDPOINT)) parent = serving;
  MemoryRegion made = {.handle = {region, [parent](fid_mr* open) { Close()(open); }}};

  if (domain.Needs(FI_MR_ENDPOINT)) {
    rc = fi_mr_bind(region, &serving->get()->fid, 0);
    if (rc == 0) rc = fi_mr_enable(region);
    if (rc != 0) return RegistrationError(-rc, "fi_mr_bind");
  } else {
    made.descriptor = fi_mr_desc(region);
  }
  if (domain.Needs(FI_MR_VIRT_ADDR))
    made.remote_address = reinterpret_cast<uintptr_t>(range.data());
  made.remote_key = fi_mr_key(region);
  return made;
}

}  // namespace rdmad::libfabric
