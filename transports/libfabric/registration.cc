#include "transports/libfabric/registration.h"

#include <rdma/fi_errno.h>

#include <array>
#include <utility>

#include "common/random.h"
#include "common/status.h"

namespace rdmad::libfabric {
namespace {

constexpr int kKeyTries = 8;

// Not FI_REMOTE_WRITE: we never write, and p4d would refuse it.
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

int RegisterOnGpu(const Domain& domain, const Segment& segment, int dma_buf, fid_mr** region) {
  const iovec by_address = {segment.data(), segment.size_bytes()};
  const DmaBufRange by_descriptor = {dma_buf, 0, segment.size_bytes(), segment.data()};
  struct {
    fi_mr_attr known;
    std::array<uint64_t, 8> later;  // Fields that the library may have, and the header lack.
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

absl::StatusOr<std::shared_ptr<Registration>> Registration::Make(std::shared_ptr<Endpoint> serving,
                                                                 PinLedger::Account& account,
                                                                 const Segment& segment,
                                                                 std::optional<GpuDirect> method,
                                                                 std::shared_ptr<void> mapping) {
  auto made = std::make_shared<Registration>();
  made->serving_ = std::move(serving);
  made->mapping_ = std::move(mapping);
  RDMAD_ASSIGN_OR_RETURN(made->booking_, account.Book(1, segment));

  const Domain& domain = made->serving_->domain();
  int dma_buf = -1;
  if (method) RDMAD_RETURN_IF_ERROR(made->serving_->CheckReachesGpus());
  if (method == GpuDirect::kDmaBuf) {
    if (domain.library->version() < kFirstWithDmaBuf) return Unavailable("it needs libfabric 1.20");
    RDMAD_ASSIGN_OR_RETURN(dma_buf, segment.gpu_memory().DmaBuf());
  }
  fid_mr* region = nullptr;
  int rc = -FI_ENOKEY;
  for (int tries = 0; rc == -FI_ENOKEY && tries < kKeyTries; ++tries) {
    rc = method ? RegisterOnGpu(domain, segment, dma_buf, &region)
                : fi_mr_reg(domain.domain.get(), segment.data(), segment.size_bytes(), kAccess,
                            /*offset=*/0, NewKey(domain), 0, &region, nullptr);
  }
  if (rc != 0) return account.Explain(-rc, method ? "fi_mr_regattr" : "fi_mr_reg", segment);
  made->region_.reset(region);

  if (!domain.Needs(FI_MR_ENDPOINT)) return made;
  rc = fi_mr_bind(region, &made->serving_->get()->fid, 0);
  if (rc == 0) rc = fi_mr_enable(region);
  if (rc != 0) return account.Explain(-rc, "fi_mr_bind", segment);
  return made;
}

void* Registration::descriptor() const {
  return serving_->domain().Needs(FI_MR_ENDPOINT) ? nullptr : fi_mr_desc(region_.get());
}

RemoteSlice Registration::Advertise(const Slice& slice) const {
  return {.address = serving_->domain().Needs(FI_MR_VIRT_ADDR)
                         ? reinterpret_cast<uintptr_t>(slice.data())
                         : slice.offset_bytes,
          .key = fi_mr_key(region_.get())};
}

}  // namespace rdmad::libfabric
