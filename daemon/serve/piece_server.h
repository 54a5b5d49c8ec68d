#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/engine/batches.h"
#include "daemon/engine/slot_pool.h"
#include "daemon/engine/throttle.h"
#include "daemon/fabric/rail.h"
#include "daemon/parts/versions.h"
#include "daemon/serve/dependencies.h"
#include "daemon/serve/order.h"
#include "daemon/serve/relay_tree.h"

namespace rdmad::serve {

// The serving side of a transfer. As a holder it leases parts to peers and lines them up, packs the
// pieces that are not contiguous, checksums each piece, and exposes it to be read. As a relay it
// exposes what this node has fetched.
class PieceServer final : public Actor {
 public:
  explicit PieceServer(const Dependencies& deps);

  void Supply(const wire::Process& from, wire::Supply request, Reply<wire::Response> reply);
  void Digest(const wire::Process& from, wire::Digest request, Reply<wire::Response> reply);

  void OnMembersChanged(const catalog::MembersRef& members);
  void Drain() { draining_ = true; }
  void Report(Reply<metrics::StatusReport> reply);

 private:
  using ReaderKey = std::pair<std::string, uint64_t>;  // A node, and the lease ID that it chose.

  struct Batch {
    size_t slots = 0;
    std::vector<Order> orders;  // Empty until they are ready.
  };
  struct Reader {
    wire::Process process;
    parts::LeaseRef lease;  // Of no part, if this node is its relay.
    std::optional<uint64_t> line;
    Timer expiry;
    std::map<uint64_t, Batch> batches;
    size_t slots = 0;  // Of all those.
    bool idle = false;

    // For reports. A relay learns the first two from the first batch.
    ModelKey model;
    uint64_t version = 0;
    uint64_t offered_bytes = 0;
  };
  struct Request {
    ReaderKey reader;
    uint64_t batch = 0;
    ModelKey model;
    std::shared_ptr<Port> port;
    std::vector<Order> orders;
    wire::Offers offers;  // One for each piece, and an order for each that is not declined.
    size_t slots = 0;
    std::unique_ptr<Activity> throttled;  // While it waits for the rate limit.
    Reply<wire::Response> reply;
    Timer patience;
  };

  void Accept(const ReaderKey& key, const wire::Supply& supply, Reply<wire::Response> reply);
  void SetIdle(const ReaderKey& key, bool idle);
  void EndLease(const ReaderKey& key, bool complete);
  void FindCopies(Request request, const wire::Supply& supply);
  void FindBases(Request request, const wire::Supply& supply);
  void FindPort(Request request, const std::string& name);
  void Register(Request request);
  void Enqueue(Request request);
  void StartRequests();
  void TryToStart(std::list<Request>::iterator request);
  void Prepare(Request request);
  void Offer(Request request, absl::StatusOr<std::vector<Order>> orders);
  void SetSlots(const Request& request, size_t slots);
  Batch* FindBatch(const Request& request);
  size_t CountSlotsOf(const std::string& node) const;

  const Dependencies deps_;
  engine::SlotPool pool_;
  std::map<ReaderKey, Reader> readers_;
  RelayTree relay_tree_;
  engine::Throttle throttle_;
  std::list<Request> waiting_;  // For the rate limit, and then for slots.
  uint64_t bytes_sent_ = 0;
  bool draining_ = false;
};

}  // namespace rdmad::serve
