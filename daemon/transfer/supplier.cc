#include "daemon/transfer/supplier.h"

#include <algorithm>

#include "common/text.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/movement.h"

namespace rdmad {
namespace {

constexpr size_t kMaxReaders = 65'536;
constexpr size_t kMaxBatchesOfReader = 4 * kMostBatchesInFlight;

// So that a node that stalls cannot keep the others from packing (ALONE).
constexpr size_t kMaxSlotsOfNode = SlotPool::kSlots / 2;

// Well below the reader's timeout, so that a busy holder is not taken for a dead one.
constexpr absl::Duration kSlotPatience = absl::Seconds(2);

wire::Response NoOffers(const absl::Status& port_error = absl::OkStatus()) {
  wire::Response response;
  wire::Offers& offers = *response.mutable_offers();
  if (!port_error.ok()) *offers.mutable_obstacle() = ToWire(Finding::Of(port_error));
  return response;
}

LeaseTerms TermsFor(const wire::Process& reader) {
  return {.holder = "node " + Quote(reader.node())};
}

absl::StatusOr<wire::Response> DigestShards(const Part& part, const wire::Digest& request,
                                            ThreadPool& pool) {
  const std::vector<PartLayout::Shard>& shards = part.index->layout->shards;
  if (std::cmp_greater(request.shards_size(), shards.size()) ||
      std::ranges::any_of(request.shards(), [&](uint32_t i) { return i >= shards.size(); })) {
    return FailedPrecondition("the part has no such shard");
  }
  std::vector<uint64_t> checksums;
  std::vector<Slice> unhashed;
  for (const uint32_t shard : request.shards()) {
    if (part.checksums.empty()) {
      unhashed.push_back(
          {part.segment, part.index->offsets_bytes[shard],
           ByteCount(shards[shard].tensor.dtype, shards[shard].BoxFor(part.index->rank))});
    } else {
      checksums.push_back(part.checksums[shard]);
    }
  }
  if (!unhashed.empty()) {
    RDMAD_ASSIGN_OR_RETURN(checksums, ChecksumsOf(unhashed, pool));
  }
  wire::Response response;
  response.mutable_digests()->mutable_checksums()->Add(checksums.begin(), checksums.end());
  return response;
}

}  // namespace

Supplier::Supplier(const NodeContext& context)
    : Actor(context.supplier), context_(context), pool_(Callback<size_t>([this](size_t slot) {
        pool_.Return(slot);
        StartRequests();
      })) {}

void Supplier::Digest(const wire::Process& from, wire::Digest request,
                      Reply<wire::Response> reply) {
  const std::vector<uint64_t> parts = {request.part()};
  auto on_leased = [this, request = std::move(request),
                    reply = std::move(reply)](const absl::StatusOr<LeaseRef>& lease) mutable {
    if (!lease.ok()) return reply(lease.status());
    Offload(
        WorkOn(*(*lease)->parts.front()->segment),
        [held = *lease, request = std::move(request), &pool = runtime().compute_pool()] {
          return DigestShards(*held->parts.front(), request, pool);
        },
        std::move(reply));
  };
  context_.versions.Send(&Versions::Grant, parts, TermsFor(from),
                         Then<LeaseRef>(std::move(on_leased)));
}

void Supplier::Supply(const wire::Process& from, wire::Supply request,
                      Reply<wire::Response> reply) {
  const ReaderKey key = {from.node(), request.lease()};
  if (request.end_lease()) {
    readers_.erase(key);
    return reply(NoOffers());
  }
  if (readers_.contains(key)) return Accept(key, request, std::move(reply));
  if (readers_.size() >= kMaxReaders) return reply(Unavailable("the holder has too many readers"));

  const std::vector<uint64_t> parts(request.parts().begin(), request.parts().end());
  auto on_leased = [this, from, key, request = std::move(request),
                    reply = std::move(reply)](const absl::StatusOr<LeaseRef>& lease) mutable {
    if (!lease.ok()) return reply(lease.status());
    readers_.try_emplace(key, Reader{from, *lease});
    Accept(key, request, std::move(reply));
  };
  context_.versions.Send(&Versions::Grant, parts, TermsFor(from),
                         Then<LeaseRef>(std::move(on_leased)));
}

void Supplier::OnMembersChanged(const MembersRef& members) {
  std::erase_if(readers_, [&](const auto& entry) { return members->IsGone(entry.second.process); });
}

void Supplier::Report(Reply<StatusReport> reply) {
  StatusReport report;
  report.set_bytes_sent(bytes_sent_);
  report.mutable_memory()->set_pool_bytes(pool_.size_bytes());
  reply(std::move(report));
}

void Supplier::Accept(const ReaderKey& key, const wire::Supply& supply,
                      Reply<wire::Response> reply) {
  Reader& reader = readers_.at(key);
  reader.expiry = After(kLeaseLifetime, [this, key] { readers_.erase(key); });
  for (const uint64_t batch : supply.finished()) reader.batches.erase(batch);
  if (supply.pieces().empty()) return reply(NoOffers());

  absl::StatusOr<std::vector<Order>> orders = ParseOrders(supply, *reader.lease);
  if (!orders.ok()) return reply(orders.status());
  if (reader.batches.size() >= kMaxBatchesOfReader ||
      !reader.batches.try_emplace(supply.batch()).second) {
    return reply(InvalidArgument("the reader repeats a batch, or does not finish its batches"));
  }
  Request request = {.reader = key, .batch = supply.batch(), .orders = *std::move(orders)};

  request.reply = std::move(reply);
  context_.fabric.Send(
      &Fabric::FindPort, supply.port(),
      Then<std::shared_ptr<Port>>([this, request = std::move(request)](auto port) mutable {
        if (!port.ok()) return request.reply(NoOffers(port.status()));
        request.port = *std::move(port);
        Register(std::move(request));
      }));
}

absl::StatusOr<std::vector<Supplier::Order>> Supplier::ParseOrders(const wire::Supply& supply,
                                                                   const Lease& lease) {
  if (std::cmp_greater(supply.pieces_size(), kPiecesPerBatch)) {
    return InvalidArgument("a batch has more than %d pieces", kPiecesPerBatch);
  }
  std::vector<Order> orders;
  for (const wire::Supply::Piece& piece : supply.pieces()) {
    if (piece.part() >= lease.parts.size()) return InvalidArgument("a piece names no leased part");
    Order& order = orders.emplace_back(Order{.part = lease.parts[piece.part()]});
    for (const wire::Supply::Cut& cut : piece.cuts()) {
      order.cuts.push_back({cut.shard(), ReadBox(cut)});
    }
    RDMAD_ASSIGN_OR_RETURN(order.location, LocatePiece(*order.part->index, order.cuts));
  }
  return orders;
}

// The first time, this can take seconds, which must not be a compute worker's.
void Supplier::Register(Request request) {
  const Work kind = WorkFor(request.orders, Work::kBlocking);
  auto work = [gpus = context_.gpus, port = request.port,
               orders = std::move(request.orders)]() mutable -> absl::StatusOr<std::vector<Order>> {
    for (Order& order : orders) {
      if (order.part->segment->gpu() != nullptr) {
        RouteFromGpu(*gpus, port, order);
      } else if (order.location.offset_bytes) {
        RDMAD_RETURN_IF_ERROR(port->Register(order.part->segment));
      }
    }
    return std::move(orders);
  };
  Offload(kind, std::move(work),
          Then<std::vector<Order>>([this, request = std::move(request)](auto orders) mutable {
            if (!orders.ok()) return request.reply(NoOffers(orders.status()));
            request.orders = *std::move(orders);
            request.slots = std::ranges::count_if(
                request.orders, [](const Order& order) { return !order.location.offset_bytes; });
            Enqueue(std::move(request));
          }));
}

// A port that reaches the GPU reads a piece in place, or from where it is packed on that GPU. For
// any other port, every piece is packed into host memory.
void Supplier::RouteFromGpu(Gpus& gpus, const std::shared_ptr<Port>& port, Order& order) {
  const auto reach = [&]() -> absl::Status {
    const SegmentRef& snapshot = order.part->segment;
    RDMAD_RETURN_IF_ERROR(gpus.ladder().Reach(port, snapshot));
    if (order.location.offset_bytes) return absl::OkStatus();
    const absl::StatusOr<SegmentRef> space = gpus.PackSpace(*snapshot->gpu(), SlotPool::kSizeBytes);
    if (!space.ok()) return ExplainGpuRefusal(space.status()).ToError();
    RDMAD_RETURN_IF_ERROR(gpus.ladder().Reach(port, *space));
    order.pack_space = *space;
    return absl::OkStatus();
  };
  const absl::Status reached = reach();
  if (reached.ok()) return;
  order.location.offset_bytes.reset();
  if (port->info().rdma) order.host_staging = Finding::Of(reached);
}

Work Supplier::WorkFor(const std::vector<Order>& orders, Work on_host) {
  const auto is_on_gpu = [](const Order& order) { return order.part->segment->gpu() != nullptr; };
  return std::ranges::any_of(orders, is_on_gpu) ? Work::kGpu : on_host;
}

void Supplier::Enqueue(Request request) {
  const auto queued = waiting_.insert(waiting_.end(), std::move(request));
  queued->patience = After(kSlotPatience, [this, queued] {
    queued->reply(NoOffers());
    waiting_.erase(queued);
  });
  StartRequests();
}

void Supplier::StartRequests() {
  for (auto request = waiting_.begin(); request != waiting_.end();) {
    if (FindBatch(*request) == nullptr) {
      request->reply(NoOffers());
    } else if (HasRoomFor(*request)) {
      request->patience.Cancel();
      Prepare(std::move(*request));
    } else {
      ++request;
      continue;
    }
    request = waiting_.erase(request);
  }
}

bool Supplier::HasRoomFor(const Request& request) const {
  size_t slots = request.slots;
  const std::string& node = request.reader.first;
  for (auto it = readers_.lower_bound({node, 0}); it != readers_.end() && it->first.first == node;
       ++it) {
    for (const auto& [id, batch] : it->second.batches) slots += batch.slots;
  }
  return request.slots <= pool_.free_slots() && slots <= kMaxSlotsOfNode;
}

void Supplier::Prepare(Request request) {
  FindBatch(request)->slots = request.slots;
  for (Order& order : request.orders) {
    const auto [size, in_place] = order.location;
    absl::StatusOr<Slice> slice =
        in_place ? Slice{order.part->segment, *in_place, size} : pool_.Take(size, order.pack_space);
    if (!slice.ok()) return request.reply(slice.status());
    order.slice = *std::move(slice);
  }
  const Work kind = WorkFor(request.orders, Work::kCompute);
  auto work = [gpus = context_.gpus, orders = std::move(request.orders),
               port = request.port]() mutable { return Fulfil(*gpus, std::move(orders), *port); };
  Offload(kind, std::move(work),
          Then<std::vector<Order>>([this, request = std::move(request)](auto orders) mutable {
            Offer(std::move(request), std::move(orders));
          }));
}

absl::StatusOr<std::vector<Supplier::Order>> Supplier::Fulfil(Gpus& gpus, std::vector<Order> orders,
                                                              Port& port) {
  for (Order& order : orders) {
    if (!order.location.offset_bytes) {
      RDMAD_RETURN_IF_ERROR(
          GatherPiece(gpus, *order.part->index, order.part->segment, order.cuts, order.slice));
    }
    RDMAD_ASSIGN_OR_RETURN(order.checksum, ChecksumOf(order.slice));
    RDMAD_ASSIGN_OR_RETURN(order.grant, port.Expose(order.slice));
  }
  return orders;
}

void Supplier::Offer(Request request, absl::StatusOr<std::vector<Order>> orders) {
  Batch* batch = FindBatch(request);
  if (batch == nullptr || !orders.ok()) {
    return request.reply(NoOffers(orders.status()));
  }
  wire::Response response;
  for (const Order& order : *orders) {
    wire::Offers::Offer& offer = *response.mutable_offers()->add_offers();
    *offer.mutable_slice() = ToWire(order.grant.remote);
    offer.set_checksum(order.checksum);
    if (order.host_staging)
      *response.mutable_offers()->mutable_host_staging() = ToWire(*order.host_staging);
    bytes_sent_ += order.slice.size_bytes;  // One-sided reads cannot be counted as they happen.
  }
  batch->orders = *std::move(orders);
  request.reply(std::move(response));
}

Supplier::Batch* Supplier::FindBatch(const Request& request) {
  const auto reader = readers_.find(request.reader);
  if (reader == readers_.end()) return nullptr;
  const auto batch = reader->second.batches.find(request.batch);
  return batch == reader->second.batches.end() ? nullptr : &batch->second;
}

}  // namespace rdmad
