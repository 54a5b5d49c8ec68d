#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/fabric/rail.h"
#include "daemon/store/versions.h"
#include "daemon/transfer/batches.h"
#include "daemon/transfer/slot_pool.h"

namespace rdmad {

// The holder's side of a transfer: leases parts to peers, packs the pieces that are not
// contiguous, checksums each piece, and exposes it to be read.
class Supplier final : public Actor {
 public:
  explicit Supplier(const NodeContext& context);

  void Supply(const wire::Process& from, wire::Supply request, Reply<wire::Response> reply);
  void Digest(const wire::Process& from, wire::Digest request, Reply<wire::Response> reply);

  void OnMembersChanged(const MembersRef& members);
  void Report(Reply<StatusReport> reply);

 private:
  using ReaderKey = std::pair<std::string, uint64_t>;  // A node, and the lease ID that it chose.

  struct Order {
    PartRef part;
    std::vector<Cut> cuts;
    PieceLocation location;  // With no offset, it is packed.
    SegmentRef pack_space;   // Null for the host's pool.
    std::optional<Finding> host_staging;
    Slice slice;
    uint64_t checksum = 0;
    Grant grant;
  };
  struct Batch {
    size_t slots = 0;
    std::vector<Order> orders;  // Empty until they are ready.
  };
  struct Reader {
    wire::Process process;
    LeaseRef lease;
    Timer expiry;
    std::map<uint64_t, Batch> batches;
  };
  struct Request {
    ReaderKey reader;
    uint64_t batch = 0;
    std::shared_ptr<Port> port;
    std::vector<Order> orders;
    size_t slots = 0;
    Reply<wire::Response> reply;
    Timer patience;
  };

  void Accept(const ReaderKey& key, const wire::Supply& supply, Reply<wire::Response> reply);
  void Register(Request request);
  void Enqueue(Request request);
  void StartRequests();
  void Prepare(Request request);
  void Offer(Request request, absl::StatusOr<std::vector<Order>> orders);
  Batch* FindBatch(const Request& request);
  bool HasRoomFor(const Request& request) const;

  static absl::StatusOr<std::vector<Order>> ParseOrders(const wire::Supply& supply,
                                                        const Lease& lease);
  static void RouteFromGpu(Gpus& gpus, const std::shared_ptr<Port>& port, Order& order);
  static absl::StatusOr<std::vector<Order>> Fulfil(Gpus& gpus, std::vector<Order> orders,
                                                   Port& port);
  static Work WorkFor(const std::vector<Order>& orders, Work on_host);

  const NodeContext& context_;
  SlotPool pool_;
  std::map<ReaderKey, Reader> readers_;
  std::list<Request> waiting_;  // For slots.
  uint64_t bytes_sent_ = 0;
};

}  // namespace rdmad
