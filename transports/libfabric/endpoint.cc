#include "transports/libfabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "common/status.h"
#include "transports/finding.h"

namespace rdmad::libfabric {
namespace {

constexpr size_t kQueueEntries = 256;
constexpr size_t kMaxNameBytes = 256;

// FI_OPT_EFA_EMULATED_READ, which headers have only from 1.18 on.
constexpr int kEmulatedReadOption = FI_OPT_EFA_RNR_RETRY + 1;

// An EFA name starts with a GID and a queue pair's number, which a later endpoint may get again.
// Before 2.6, holding two such names at once makes the provider crash.
constexpr size_t kEfaPlaceBytes = 18;

// EFA's numbers for a peer that never answered, or whose handshake never finished.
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

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(std::shared_ptr<const Domain> domain) {
  std::unique_ptr<Endpoint> endpoint(new Endpoint(std::move(domain)));
  RDMAD_RETURN_IF_ERROR(endpoint->OpenQueues());
  RDMAD_RETURN_IF_ERROR(endpoint->Enable());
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

absl::Status Endpoint::Enable() {
  const Library& library = *domain_->library;
  RDMAD_RETURN_IF_ERROR(OpenInto(endpoint_, library, "fi_endpoint", [&](auto** out) {
    return fi_endpoint(domain_->domain.get(), domain_->info.get(), out, nullptr);
  }));
  int rc = fi_ep_bind(get(), &events_->fid, 0);
  if (rc == 0) rc = fi_ep_bind(get(), &peers_->fid, 0);
  if (rc == 0) rc = fi_ep_bind(get(), &completions_->fid, FI_TRANSMIT | FI_RECV);
  if (rc != 0) return library.Error(rc, "fi_ep_bind");
  peer_to_peer_ = RequirePeerToPeer();
  if (rc = fi_enable(get()); rc != 0) return library.Error(rc, "fi_enable");

  size_t size = kMaxNameBytes;
  name_.resize(size);
  if (rc = fi_getname(&get()->fid, name_.data(), &size); rc != 0) {
    return library.Error(rc, "fi_getname");
  }
  name_.resize(size);
  return absl::OkStatus();
}

// Left to itself, the provider would hide the lack of GPUDirect behind slow copies of its own.
absl::Status Endpoint::RequirePeerToPeer() {
  if ((domain_->info->caps & FI_HMEM) == 0) {
    return Unavailable("this libfabric offers no FI_HMEM, as when it was built without CUDA");
  }
  constexpr int kCudaCallsPermitted = FI_OPT_FI_HMEM_P2P + 2;  // Since 1.18. It may be refused.
  const bool permitted = false;
  fi_setopt(&get()->fid, FI_OPT_ENDPOINT, kCudaCallsPermitted, &permitted, sizeof(permitted));
  const int required = FI_HMEM_P2P_REQUIRED;
  const int rc =
      fi_setopt(&get()->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &required, sizeof(required));
  return rc == 0 ? absl::OkStatus() : domain_->library->Error(rc, "requiring FI_OPT_FI_HMEM_P2P");
}

absl::Status Endpoint::CheckReachesGpus() const {
  if (EmulatesReads().value_or(false)) return Unavailable("the provider emulates reads");
  return peer_to_peer_;
}

absl::StatusOr<Endpoint::Peer> Endpoint::AddPeer(const std::string& peer_name) {
  // The provider takes no length, and reads as much as its own names have.
  if (peer_name.size() != name_.size()) {
    return InvalidArgument("the peer's address has %d bytes, not %d", peer_name.size(),
                           name_.size());
  }
  const MutexLock lock(domain_->mutex);
  Peer peer = {.identity = domain_->is_efa() ? peer_name.substr(0, kEfaPlaceBytes) : peer_name,
               .serial = ++peers_added_};
  if (const auto earlier = known_.find(peer.identity); earlier != known_.end())
    RemoveNow(earlier->second);
  const int inserted = fi_av_insert(peers_.get(), peer_name.data(), 1, &peer.address, 0, nullptr);
  if (inserted == 1) return known_[peer.identity] = peer;
  // On EFA this makes an address handle, which the network can refuse.
  return Diagnose(
      domain_->is_efa() ? Problem::kEfaUnreachable : Problem::kNoRoute,
      domain_->library->Error(inserted < 0 ? inserted : -FI_EADDRNOTAVAIL, "fi_av_insert"));
}

void Endpoint::RemovePeer(Peer peer) {
  const MutexLock lock(leaving_mutex_);
  leaving_.push_back(std::move(peer));
}

void Endpoint::RemoveNow(const Peer& peer) {
  const auto known = known_.find(peer.identity);
  if (known == known_.end() || known->second.serial != peer.serial) return;
  fi_av_remove(peers_.get(), &known->second.address, 1, 0);
  known_.erase(known);
}

absl::StatusOr<size_t> Endpoint::Poll(std::span<fi_cq_entry> completions) {
  std::vector<Peer> leaving;
  {
    const MutexLock lock(leaving_mutex_);
    leaving.swap(leaving_);
  }
  const MutexLock lock(domain_->mutex);
  for (const Peer& peer : leaving) RemoveNow(peer);
  const ssize_t count = fi_cq_read(completions_.get(), completions.data(), completions.size());
  if (count == -FI_EAGAIN) return 0;
  if (count == -FI_EAVAIL) return ReadFailure();
  if (count < 0) return domain_->library->Error(count, "fi_cq_read");
  return static_cast<size_t>(count);
}

absl::Status Endpoint::ReadFailure() {
  // Later releases have more fields, and may fill them whatever release was asked for.
  std::array<fi_cq_err_entry, 2> room = {};
  const fi_cq_err_entry& failure = room.front();
  if (const ssize_t rc = fi_cq_readerr(completions_.get(), room.data(), 0); rc < 0) {
    return domain_->library->Error(rc, "fi_cq_readerr");
  }
  return Explain("an RMA read failed", failure.err, failure.prov_errno);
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

std::optional<bool> Endpoint::EmulatesReads() const {
  bool emulated = false;
  size_t size = sizeof(emulated);
  if (!domain_->is_efa() ||
      fi_getopt(&get()->fid, FI_OPT_ENDPOINT, kEmulatedReadOption, &emulated, &size) != 0) {
    return std::nullopt;
  }
  return emulated;
}

bool Endpoint::Close() {
  const MutexLock lock(domain_->mutex);
  return endpoint_ == nullptr || fi_close(&endpoint_.release()->fid) == 0;
}

}  // namespace rdmad::libfabric
