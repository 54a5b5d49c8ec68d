#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "transports/libfabric/library.h"

namespace rdmad::libfabric {

// FI_MR_BASIC, which later headers deprecate: an old name for three bits at once.
inline constexpr int kBasicMemoryMode = 1;

// One NIC, open. Everything made from it keeps it alive.
struct Domain {
  static absl::StatusOr<std::shared_ptr<const Domain>> Open(std::shared_ptr<const Library> library,
                                                            Info info);

  bool Needs(int memory_mode) const;
  bool is_efa() const;

  std::shared_ptr<const Library> library;
  Info info;
  Handle<fid_fabric> fabric;
  Handle<fid_domain> domain;

  // Held for polling, closing and changing peers. EFA has not always locked these against each
  // other, and polling one queue walks lists that the whole domain shares.
  mutable Mutex mutex;
};

// A reliable datagram endpoint, with queues and an address vector of its own. Thread-safe, but
// for Close.
class Endpoint {
 public:
  static absl::StatusOr<std::unique_ptr<Endpoint>> Open(std::shared_ptr<const Domain> domain);

  ~Endpoint() { Close(); }

  const Domain& domain() const { return *domain_; }
  fid_ep* get() const { return endpoint_.get(); }

  // Opaque bytes for another endpoint's AddPeer.
  const std::string& name() const { return name_; }

  // Why its NIC cannot read and write GPU memory itself, or OK.
  absl::Status CheckReachesGpus() const;

  struct Peer {
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    std::string identity;
    uint64_t serial = 0;
  };

  // Replaces an earlier peer at the same place, whose removal then does nothing. Blocks.
  absl::StatusOr<Peer> AddPeer(const std::string& peer_name);

  // Takes effect at the next Poll, and so never waits for the provider.
  void RemovePeer(Peer peer);

  // Drives the provider, which may do nothing otherwise, even to serve a peer's reads. Returns how
  // many operations completed, or the error of one that failed.
  absl::StatusOr<size_t> Poll(std::span<fi_cq_entry> completions);

  // Errors that belong to no operation of ours, as in a handshake or in serving a peer. With no
  // queue to report them on, EFA would abort.
  absl::Status DrainEvents();

  // Whether the provider stands in for the device's RDMA reads. Nothing if it does not say.
  std::optional<bool> EmulatesReads() const;

  // After this the provider writes nothing more for the endpoint. If it returns false, it might.
  bool Close();

 private:
  explicit Endpoint(std::shared_ptr<const Domain> domain) : domain_(std::move(domain)) {}
  absl::Status OpenQueues();
  absl::Status Enable();
  absl::Status RequirePeerToPeer();
  absl::Status ReadFailure();
  absl::Status Explain(const char* what, int error, int provider_error) const;
  void RemoveNow(const Peer& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(domain_->mutex);

  const std::shared_ptr<const Domain> domain_;
  Handle<fid_eq> events_;
  Handle<fid_av> peers_;
  Handle<fid_cq> completions_;
  Handle<fid_ep> endpoint_;
  std::string name_;
  absl::Status peer_to_peer_;
  std::map<std::string, Peer> known_ ABSL_GUARDED_BY(domain_->mutex);  // By identity.
  uint64_t peers_added_ ABSL_GUARDED_BY(domain_->mutex) = 0;
  Mutex leaving_mutex_;
  std::vector<Peer> leaving_ ABSL_GUARDED_BY(leaving_mutex_);
};

}  // namespace rdmad::libfabric
