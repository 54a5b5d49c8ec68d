#include "transports/libfabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "common/environment.h"
#include "common/status.h"
#include "transports/finding.h"
#include "transports/libfabric/environment.h"
#include "transports/libfabric/libfabric_transport.h"

namespace rdmad::libfabric {
namespace {

constexpr size_t kQueueEntries = 256;
constexpr size_t kCompletionsAtOnce = 64;
constexpr size_t kMaxNameBytes = 256;

// FI_OPT_EFA_EMULATED_READ, which headers have only from 1.18 on.
constexpr int kEmulatedReadOption = FI_OPT_EFA_RNR_RETRY + 1;

// An EFA name starts with a GID and a queue pair's number.
constexpr size_t kEfaPlaceBytes = 18;

// EFA's error numbers for a peer that never answered, or whose handshake never finished.
constexpr auto kEfaNeverAnswered = std::to_array({15, 4126});

// Calls `open(T**)`, and gives the result to `handle`.
template <typename T, typename Function>
absl::Status OpenInto(Handle<T>& handle, const Library& library, const char* call, Function open) {
  T* opened = nullptr;
  if (const int rc = open(&opened); rc != 0) return library.Error(rc, call);
  handle.reset(opened);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Domain>> Domain::Open(std::shared_ptr<const Library> library,
                                                           Info info) {
  auto made = std::make_shared<Domain>();
  made->library = std::move(library);
  made->info = std::move(info);
  if (made->Needs(FI_MR_ENDPOINT) && made->Needs(FI_MR_LOCAL)) {
    return Unavailable("the provider would need every segment registered anew for each peer");
  }
  RDMAD_RETURN_IF_ERROR(OpenInto(made->fabric, *made->library, "fi_fabric", [&](auto** out) {
    return made->library->fabric(made->info->fabric_attr, out, nullptr);
  }));
  RDMAD_RETURN_IF_ERROR(OpenInto(made->domain, *made->library, "fi_domain", [&](auto** out) {
    return fi_domain(made->fabric.get(), made->info.get(), out, nullptr);
  }));
  return made;
}

bool Domain::Needs(int memory_mode) const {
  int needed = info->domain_attr->mr_mode;
  if (needed == kBasicMemoryMode) needed = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  return (needed & memory_mode) != 0;
}

bool Domain::is_efa() const { return std::strcmp(info->fabric_attr->prov_name, kEfa) == 0; }

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(std::shared_ptr<const Domain> domain,
                                                         Depths depths) {
  std::unique_ptr<Endpoint> endpoint(new Endpoint(std::move(domain)));
  RDMAD_RETURN_IF_ERROR(endpoint->OpenQueues());
  RDMAD_RETURN_IF_ERROR(endpoint->Enable(depths));
  // Until its first poll, EFA has no receive buffers posted and rejects peers.
  RDMAD_RETURN_IF_ERROR(endpoint->Poll([](void*, const absl::Status&) {}));
  return endpoint;
}

absl::Status Endpoint::OpenQueues() {
  const Library& library = *domain_->library;
  RDMAD_RETURN_IF_ERROR(OpenInto(events_, library, "fi_eq_open", [&](auto** out) {
    fi_eq_attr attributes = {.size = kQueueEntries, .wait_obj = FI_WAIT_UNSPEC};
    return fi_eq_open(domain_->fabric.get(), &attributes, out, nullptr);
  }));
  RDMAD_RETURN_IF_ERROR(OpenInto(peers_, library, "fi_av_open", [&](auto** out) {
    fi_av_attr attributes = {.type = FI_AV_TABLE};
    return fi_av_open(domain_->domain.get(), &attributes, out, nullptr);
  }));
  return OpenInto(completions_, library, "fi_cq_open", [&](auto** out) {
    fi_cq_attr attributes = {
        .size = kQueueEntries, .format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_NONE};
    return fi_cq_open(domain_->domain.get(), &attributes, out, nullptr);
  });
}

absl::Status Endpoint::Enable(Depths depths) {
  const Library& library = *domain_->library;
  const Info shape(library.dupinfo(domain_->info.get()), library.freeinfo);
  if (shape == nullptr) return library.Error(-FI_ENOMEM, "fi_dupinfo");
  shape->tx_attr->size = depths.send;
  shape->rx_attr->size = depths.receive;
  RDMAD_RETURN_IF_ERROR(OpenInto(endpoint_, library, "fi_endpoint", [&](auto** out) {
    return fi_endpoint(domain_->domain.get(), shape.get(), out, nullptr);
  }));
  int rc = fi_ep_bind(get(), &events_->fid, 0);
  if (rc == 0) rc = fi_ep_bind(get(), &peers_->fid, 0);
  if (rc == 0) rc = fi_ep_bind(get(), &completions_->fid, FI_TRANSMIT | FI_RECV);
  if (rc != 0) return library.Error(rc, "fi_ep_bind");
  peer_to_peer_ = RequirePeerToPeer();
  if (rc = fi_enable(get()); rc != 0) {
    absl::Status error = library.Error(rc, "fi_enable");
    if (!domain_->is_efa()) return error;
    return Unavailable("%s; other programs may have taken all %d of the device's queue pairs",
                       error.message(), shape->domain_attr->ep_cnt);
  }
  reads_natively_ = AskIfReadsAreNative();

  size_t size = kMaxNameBytes;
  name_.resize(size);
  if (rc = fi_getname(&get()->fid, name_.data(), &size); rc != 0) {
    return library.Error(rc, "fi_getname");
  }
  name_.resize(size);
  return absl::OkStatus();
}

// Without this option, the provider would hide a lack of GPUDirect behind slow copies of its own.
absl::Status Endpoint::RequirePeerToPeer() {
  if ((domain_->info->caps & FI_HMEM) == 0) return Unavailable("this libfabric offers no FI_HMEM");
  constexpr int kCudaCallsPermitted = FI_OPT_FI_HMEM_P2P + 2;  // Since 1.18. Failure is harmless.
  const bool permitted = false;
  fi_setopt(&get()->fid, FI_OPT_ENDPOINT, kCudaCallsPermitted, &permitted, sizeof(permitted));
  const int required = FI_HMEM_P2P_REQUIRED;
  const int rc =
      fi_setopt(&get()->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &required, sizeof(required));
  return rc == 0 ? absl::OkStatus() : domain_->library->Error(rc, "requiring FI_OPT_FI_HMEM_P2P");
}

absl::Status Endpoint::CheckReachesGpus() const {
  if (!reads_natively_) return Unavailable("the provider emulates reads");
  if ((domain_->info->caps & FI_HMEM) != 0) return peer_to_peer_;
  return Unavailable("%s: %s", peer_to_peer_.message(), ExplainLackOfCuda());
}

std::string Endpoint::PlaceOf(const std::string& peer_name) const {
  return domain_->is_efa() ? peer_name.substr(0, kEfaPlaceBytes) : peer_name;
}

absl::StatusOr<fi_addr_t> Endpoint::AddPeer(const std::string& peer_name) {
  const MutexLock lock(domain_->mutex);
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  const int inserted = fi_av_insert(peers_.get(), peer_name.data(), 1, &peer, 0, nullptr);
  if (inserted != 1) {  // On EFA this makes an address handle, which the network can refuse.
    return Diagnose(
        domain_->is_efa() ? Problem::kEfaUnreachable : Problem::kNoRoute,
        domain_->library->Error(inserted < 0 ? inserted : -FI_EADDRNOTAVAIL, "fi_av_insert"));
  }
  ++peer_count_;
  return peer;
}

void Endpoint::RemovePeer(fi_addr_t peer) {
  const MutexLock lock(domain_->mutex);
  fi_av_remove(peers_.get(), &peer, 1, 0);
  --peer_count_;
}

absl::StatusOr<bool> Endpoint::Read(std::span<std::byte> target, void* descriptor, fi_addr_t peer,
                                    uint64_t address, uint64_t key, fi_context2* context) {
  const MutexLock lock(domain_->mutex);
  const ssize_t rc =
      fi_read(get(), target.data(), target.size(), descriptor, peer, address, key, context);
  if (rc != 0 && rc != -FI_EAGAIN) return domain_->library->Error(rc, "fi_read");
  return rc == 0;
}

absl::Status Endpoint::Poll(absl::FunctionRef<void(void*, const absl::Status&)> finished) {
  const MutexLock lock(domain_->mutex);
  std::array<fi_cq_entry, kCompletionsAtOnce> entries;
  while (true) {
    const ssize_t count = fi_cq_read(completions_.get(), entries.data(), entries.size());
    if (count == -FI_EAGAIN) return absl::OkStatus();
    if (count < 0 && count != -FI_EAVAIL) return domain_->library->Error(count, "fi_cq_read");
    for (ssize_t i = 0; i < count; ++i) finished(entries[i].op_context, absl::OkStatus());
    if (count >= 0) continue;

    // Later releases have a larger struct, and may fill all of it whatever API version we asked
    // for.
    std::array<fi_cq_err_entry, 2> room = {};
    const fi_cq_err_entry& failure = room.front();
    if (const ssize_t rc = fi_cq_readerr(completions_.get(), room.data(), 0); rc < 0) {
      return domain_->library->Error(rc, "fi_cq_readerr");
    }
    finished(failure.op_context, Explain("an RMA read failed", failure.err, failure.prov_errno));
  }
}

absl::Status Endpoint::Explain(const char* what, int error, int provider_error) const {
  const bool unreachable =
      domain_->is_efa() && std::ranges::count(kEfaNeverAnswered, provider_error) > 0;
  return Diagnose(unreachable ? Problem::kEfaUnreachable : Problem::kNoResponse,
                  Unavailable("%s, provider error %d",
                              domain_->library->Error(-error, what).message(), provider_error));
}

absl::Status Endpoint::DrainEvents() {
  uint32_t event = 0;
  std::array<std::byte, kMaxNameBytes> entry = {};
  ssize_t rc = 0;
  while ((rc = fi_eq_read(events_.get(), &event, entry.data(), entry.size(), 0)) > 0) continue;
  if (rc != -FI_EAVAIL) return absl::OkStatus();
  fi_eq_err_entry failure = {};
  fi_eq_readerr(events_.get(), &failure, 0);
  return Explain("the provider reported", failure.err, failure.prov_errno);
}

bool Endpoint::AskIfReadsAreNative() const {
  if (!domain_->is_efa()) return !IsSoftwareProvider(domain_->info->fabric_attr->prov_name);
  bool emulated = false;
  size_t size = sizeof(emulated);
  const int rc = fi_getopt(&get()->fid, FI_OPT_ENDPOINT, kEmulatedReadOption, &emulated, &size);
  // 1.17 lacks the option. It either obeys the variable or aborts, so the variable is the answer.
  return rc == 0 ? !emulated : GetVariable(kDeviceRdmaVariable) == "1";
}

bool Endpoint::Close() {
  const MutexLock lock(domain_->mutex);
  return endpoint_ == nullptr || fi_close(&endpoint_.release()->fid) == 0;
}

}  // namespace rdmad::libfabric
