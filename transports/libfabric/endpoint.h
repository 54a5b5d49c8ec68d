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

// FI_MR_BASIC, which later headers deprecate: an old name for three bits at once.
inline constexpr int kBasicMemoryMode = 1;

// One NIC, open. Everything made from it keeps it alive.
struct Domain {
  static absl::StatusOr<std::shared_ptr<const Domain>> Open(std::shared_ptr<const Library> library,
                                                            Info info);

  bool Needs(int memory_mode) const;
  bool is_efa() const;
  bool is_efa_1_17() const { return is_efa() && library->version() < FI_VERSION(1, 18); }

  // What it means when a peer has never answered.
  Problem silence() const { return is_efa() ? Problem::kEfaUnreachable : Problem::kNoResponse; }

  std::shared_ptr<const Library> library;
  Info info;
  Handle<fid_fabric> fabric;
  Handle<fid_domain> domain;

  // Held for posting, polling, closing and changing peers. EFA has not always locked these against
  // each other, and polling one queue walks lists that the whole domain shares.
  mutable Mutex mutex;
};

// A reliable datagram endpoint, with queues and an address vector of its own. On EFA it costs one
// of a device's 256 queue pairs, and megabytes of packets. Thread-safe, but for Close.
class Endpoint {
 public:
  // EFA pins a packet of 9 KB for each entry, by default thousands.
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

  // Opaque bytes for another endpoint's AddPeer, all of the same length.
  const std::string& name() const { return name_; }

  // The part of a name that a later endpoint may get again.
  std::string PlaceOf(const std::string& peer_name) const;

  // Whether a NIC does the reads. Otherwise the provider emulates them with messages.
  bool reads_natively() const { return reads_natively_; }

  // Why its NIC cannot read and write GPU memory itself, or OK.
  absl::Status CheckReachesGpus() const;

  // There must never be two peers at one place: before 2.6, that makes EFA crash. Both block.
  absl::StatusOr<fi_addr_t> AddPeer(const std::string& peer_name);
  void RemovePeer(fi_addr_t peer);
  size_t peers() const { return peer_count_; }

  // Returns false if the provider cannot take it yet.
  absl::StatusOr<bool> Read(std::span<std::byte> target, void* descriptor, fi_addr_t peer,
                            uint64_t address, uint64_t key, fi_context2* context);

  // Drives the provider, which may do nothing otherwise, even to serve a peer's reads. Tells
  // `finished` of every operation that has ended. An error is the queue's own.
  absl::Status Poll(absl::FunctionRef<void(void* context, const absl::Status&)> finished);

  // Errors that belong to no operation of ours, as in a handshake or in serving a peer. They do not
  // say which peer. With no queue to report them on, EFA would abort.
  absl::Status DrainEvents();

  // After this the provider writes nothing more for the endpoint. If it returns false, it might.
  // Up to 2.4, EFA first waits for all unfinished work, and stops the whole domain meanwhile.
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
