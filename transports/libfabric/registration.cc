#include "transports/libfabric/registration.h"

#include <rdma/fi_errno.h>

#include <utility>

#include "common/random.h"
#include "common/status.h"

namespace rdmad::libfabric {
namespace {

constexpr int kKeyTries = 8;

// Where the key is ours to choose, it must not be guessable.
uint64_t NewKey(const Domain& domain) {
  if (domain.Needs(FI_MR_PROV_KEY)) return 0;
  const size_t key_bytes = domain.info->domain_attr->mr_key_size;
  return key_bytes >= sizeof(uint64_t) ? SecureRandom()
                                       : SecureRandom() % (1ULL << (8 * key_bytes));
}

}  // namespace

absl::StatusOr<std::shared_ptr<Registration>> Registration::Make(std::shared_ptr<Endpoint> serving,
                                                                 PinLedger::Account& account,
                                                                 const Segment& segment,
                                                                 std::shared_ptr<void> mapping) {
  auto made = std::make_shared<Registration>();
  made->serving_ = std::move(serving);
  made->mapping_ = std::move(mapping);
  RDMAD_ASSIGN_OR_RETURN(made->booking_, account.Book(1, segment.size_bytes()));

  // Not FI_REMOTE_WRITE: we never write, and p4d would refuse it.
  const Domain& domain = made->serving_->domain();
  fid_mr* region = nullptr;
  int rc = -FI_ENOKEY;
  for (int tries = 0; rc == -FI_ENOKEY && tries < kKeyTries; ++tries) {
    rc = fi_mr_reg(domain.domain.get(), segment.data(), segment.size_bytes(),
                   FI_READ | FI_REMOTE_READ, /*offset=*/0, NewKey(domain), 0, &region, nullptr);
  }
  if (rc != 0) return account.Explain(-rc, "fi_mr_reg", segment.size_bytes());
  made->region_.reset(region);

  if (!domain.Needs(FI_MR_ENDPOINT)) return made;
  rc = fi_mr_bind(region, &made->serving_->get()->fid, 0);
  if (rc == 0) rc = fi_mr_enable(region);
  if (rc != 0) return account.Explain(-rc, "fi_mr_bind", segment.size_bytes());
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
