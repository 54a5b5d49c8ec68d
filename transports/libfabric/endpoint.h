#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "common/mutex.h"
#include "transports/finding.h"
#include "transports/libfabric/library.h"

namespace rdmad::libfabric {

// FI_MR_BASIC, which later headers deprecate. It stands for three mode bits: see Domain::Needs.
inline constexpr int kBasicMemoryMode = 1;

// One open NIC. Everything made from it keeps it alive.
struct Domain {
  static absl::StatusOr<std::shared_ptr<const Domain>> Open(std::shared_ptr<const Library> library,
                                                            Info info);

  bool Needs(int memory_mode) const;
  bool is_efa() const;
  bool is_efa_1_17() const { return is_efa() && library->version() < FI_VERSION(1, 18); }

  // The problem to report when a peer has never answered.
  Problem silence() const { return is_efa() ? Problem::kEfaUnreachable : Problem::kNoResponse; }

  std::shared_ptr<const Library> library;
  Info info;
  Handle<fid_fabric> fabric;
  Handle<fid_domain> domain;

  // Held while posting, polling, closing or changing peers. Some EFA releases do not lock these
  // against each other, and polling one queue walks lists that the whole domain shares.
  mutable Mutex mutex;
};

// A reliable datagram endpoint, with its own queues and address vector. On EFA it costs one of a
// device's 256 queue pairs, and megabytes of packet buffers. Thread-safe, except for Close.
class Endpoint {
 public:
  // Queue sizes. EFA pins a 9 KB packet for each entry, and its defaults are in the thousands.
  struct Depths {
    size_t send = 0;
    size_t receive = 0;
  };

  static absl::StatusOr<std::unique_ptr<Endpoint>> Open(std::shared_ptr<const Domain> domain,
                                                        Depths depths);

  ~Endpoint() { Close(); }

  const Domain& domain() const { return *domain_; }
  const std::shared_ptr<const Domain>& shared_domain() const { return domain_; }
  fid_ep* get() const { return endpoint_.get(); }

  // Opaque bytes for another endpoint's AddPeer. All of a provider's names have the same length.
  const std::string& name() const { return name_; }

  // Returns the peer's *place*: the part of its name that a later endpoint may reuse. On EFA that
  // is the GID and the queue pair's number.
  std::string PlaceOf(const std::string& peer_name) const;

  // Whether a NIC does the reads. Otherwise the provider emulates them with messages.
  bool reads_natively() const { return reads_natively_; }

  // Returns OK if the NIC can access GPU memory directly, and otherwise the reason.
  absl::Status CheckReachesGpus() const;

  // AddPeer and RemovePeer block. Never add two peers with the same place: before libfabric 2.6,
  // that crashes EFA.
  absl::StatusOr<fi_addr_t> AddPeer(const std::string& peer_name);
  void RemovePeer(fi_addr_t peer);
  size_t peers() const { return peer_count_; }

  // Posts a read. Returns false if the provider cannot take it yet.
  absl::StatusOr<bool> Read(std::span<std::byte> target, void* descriptor, fi_addr_t peer,
                            uint64_t address, uint64_t key, fi_context2* context);

  // Drives the provider, which may otherwise make no progress, even in serving a peer's reads.
  // Calls `finished` for each operation that has ended. Returns an error only if the queue itself
  // fails.
  absl::Status Poll(absl::FunctionRef<void(void* context, const absl::Status&)> finished);

  // Returns errors that belong to none of our operations, as in a handshake or in serving a peer.
  // They do not say which peer. The event queue exists because EFA aborts if it cannot report them.
  absl::Status DrainEvents();

  // Closes the endpoint. Returns true if the provider can no longer write for it. Up to libfabric
  // 2.4, EFA first waits for all unfinished work, and blocks the whole domain meanwhile.
  bool Close();

 private:
  explicit Endpoint(std::shared_ptr<const Domain> domain) : domain_(std::move(domain)) {}
  absl::Status OpenQueues();
  absl::Status Enable(Depths depths);
  absl::Status RequirePeerToPeer();
  bool AskIfReadsAreNative() const;
  absl::Status Explain(const char* what, int error, int provider_error) const;

  const std::shared_ptr<const Domain> domain_;
  Handle<fid_eq> events_;
  Handle<fid_av> peers_;
  Handle<fid_cq> completions_;
  Handle<fid_ep> endpoint_;
  std::string name_;
  bool reads_natively_ = false;
  absl::Status peer_to_peer_;
  std::atomic<size_t> peer_count_ = 0;
};

}  // namespace rdmad::libfabric
