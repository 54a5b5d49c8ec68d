#include "daemon/serve/piece_server.h"

#include <algorithm>

#include "common/text.h"
#include "daemon/engine/relayed.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/movement.h"
#include "daemon/metrics/monitor.h"
#include "daemon/serve/part_digests.h"

namespace rdmad::serve {
namespace {

constexpr size_t kMaxReaders = 65'536;
constexpr size_t kMaxBatchesOfReader = 4 * engine::kMostBatchesInFlight;

// So that a node that stalls cannot keep the others from packing (ALONE).
constexpr size_t kMaxSlotsOfNode = engine::SlotPool::kSlots / 2;

// Well below the reader's timeout, so that a busy holder is not taken for a dead one.
constexpr absl::Duration kQueuePatience = absl::Seconds(2);

wire::Response NoOffers(const absl::Status& port_error = absl::OkStatus()) {
  wire::Response response;
  wire::Offers& offers = *response.mutable_offers();
  if (!port_error.ok()) *offers.mutable_obstacle() = fabric::ToWire(Finding::Of(port_error));
  return response;
}

parts::LeaseTerms TermsFor(const wire::Process& reader) {
  return {.holder = "node " + Quote(reader.node())};
}

}  // namespace

PieceServer::PieceServer(const Dependencies& deps)
    : Actor(deps.piece_server),
      deps_(deps),
      pool_(Callback<size_t>([this](size_t slot) {
        pool_.Return(slot);
        StartRequests();
      })),
      throttle_(mailbox(), deps.rate_limit) {}

void PieceServer::Digest(const wire::Process& from, wire::Digest request,
                         Reply<wire::Response> reply) {
  const std::vector<uint64_t> parts = {request.part()};
  auto on_leased = [this, request = std::move(request), reply = std::move(reply)](
                       const absl::StatusOr<parts::LeaseRef>& lease) mutable {
    if (!lease.ok()) return reply(lease.status());
    Offload(
        gpu::WorkOn(*(*lease)->parts.front()->segment),
        [held = *lease, request = std::move(request), gpus = deps_.gpus,
         &pool = runtime().compute_pool()] {
          return DigestPart(*gpus, pool, *held->parts.front(), request);
        },
        std::move(reply));
  };
  deps_.versions.Send(&parts::Versions::Grant, parts, TermsFor(from),
                      Then<parts::LeaseRef>(std::move(on_leased)));
}

void PieceServer::Supply(const wire::Process& from, wire::Supply request,
                         Reply<wire::Response> reply) {
  const ReaderKey key = {from.node(), request.lease()};
  if (request.end_lease()) {
    EndLease(key, request.complete());
    return reply(NoOffers());
  }
  if (readers_.contains(key)) return Accept(key, request, std::move(reply));
  if (draining_) return reply(Aborted("%s", Draining(deps_.node_name).message()));
  if (readers_.size() >= kMaxReaders) return reply(Unavailable("the holder has too many readers"));

  const std::vector<uint64_t> parts(request.parts().begin(), request.parts().end());
  auto on_leased = [this, from, key, request = std::move(request), reply = std::move(reply)](
                       const absl::StatusOr<parts::LeaseRef>& lease) mutable {
    if (!lease.ok()) return reply(lease.status());
    Reader& reader = readers_.try_emplace(key, Reader{from, *lease}).first->second;
    if (!(*lease)->parts.empty()) {
      reader.model = (*lease)->parts.front()->model;
      reader.version = (*lease)->parts.front()->version;
    }
    Accept(key, request, std::move(reply));
  };
  deps_.versions.Send(&parts::Versions::Grant, parts, TermsFor(from),
                      Then<parts::LeaseRef>(std::move(on_leased)));
}

void PieceServer::OnMembersChanged(const catalog::MembersRef& members) {
  std::vector<ReaderKey> gone;
  for (const auto& [key, reader] : readers_) {
    if (members->IsGone(reader.process)) gone.push_back(key);
  }
  for (const ReaderKey& key : gone) EndLease(key, /*complete=*/false);
  relay_tree_.OnMembersChanged(*members);
}

void PieceServer::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_bytes_sent(bytes_sent_);
  report.mutable_memory()->set_pool_bytes(pool_.size_bytes());
  for (const auto& [key, reader] : readers_) {
    metrics::StatusReport::Transfer& transfer =
        metrics::AddTransfer(report, "serve", reader.model, reader.version,
                             reader.lease->terms.holder, Now() - reader.lease->since);
    transfer.set_phase(metrics::NameOf(metrics::Phase::kTransfer));
    transfer.set_done_bytes(reader.offered_bytes);
  }
  reply(std::move(report));
}

void PieceServer::Accept(const ReaderKey& key, const wire::Supply& supply,
                         Reply<wire::Response> reply) {
  Reader& reader = readers_.at(key);
  reader.expiry = After(engine::kLeaseLifetime, [this, key] { EndLease(key, /*complete=*/false); });
  for (const uint64_t number : supply.finished()) {
    if (const auto batch = reader.batches.extract(number)) reader.slots -= batch.mapped().slots;
  }
  SetIdle(key, supply.idle() && reader.batches.empty());
  const int id_words = supply.relay().piece_ids_size();
  const int pieces = supply.has_relay() ? id_words / 2 : supply.pieces_size();
  if (pieces == 0) {
    wire::Response response = NoOffers();
    if (supply.has_line() && !reader.lease->parts.empty() &&
        reader.line.value_or(supply.line().id()) == supply.line().id()) {
      reader.line = supply.line().id();
      *response.mutable_offers()->mutable_place() =
          relay_tree_.Join(supply.line(), reader.process, key.second, reader.lease->parts.front());
    }
    return reply(std::move(response));
  }

  if (std::cmp_greater(pieces, engine::kPiecesPerBatch) || id_words % 2 != 0) {
    return reply(InvalidArgument("a batch is not of 1 to %d pieces", engine::kPiecesPerBatch));
  }
  if (!supply.bases().empty() && supply.bases_size() != pieces) {
    return reply(InvalidArgument("a batch has bases for only some of its pieces"));
  }
  if (supply.has_relay() && !supply.pieces().empty()) {
    return reply(InvalidArgument("a batch asks both a holder and a relay"));
  }
  absl::StatusOr<std::vector<Order>> orders = ParseOrders(supply, *reader.lease);
  if (!orders.ok()) return reply(orders.status());
  if (reader.batches.size() >= kMaxBatchesOfReader ||
      !reader.batches.try_emplace(supply.batch()).second) {
    return reply(InvalidArgument("the reader repeats a batch, or does not finish its batches"));
  }
  Request request = {.reader = key, .batch = supply.batch(), .reply = std::move(reply)};
  if (supply.has_relay()) return FindCopies(std::move(request), supply);
  request.model = orders->front().part->model;
  request.orders = *std::move(orders);
  for (int i = 0; i < pieces; ++i) request.offers.add_offers();
  if (supply.bases().empty() || supply.most_delta_percent() == 0) {
    return FindPort(std::move(request), supply.port());
  }
  FindBases(std::move(request), supply);
}

void PieceServer::FindBases(Request request, const wire::Supply& supply) {
  std::vector<uint64_t> ids;
  for (const wire::Supply::Base& base : supply.bases()) ids.push_back(base.part());
  auto on_found = [this, request = std::move(request), port = supply.port()](
                      absl::StatusOr<std::vector<parts::PartRef>> parts) mutable {
    for (size_t i = 0; parts.ok() && i < parts->size(); ++i) {
      request.orders[i].base.part = std::move((*parts)[i]);
    }
    FindPort(std::move(request), port);
  };
  deps_.versions.Send(&parts::Versions::Peek, std::move(ids),
                      Then<std::vector<parts::PartRef>>(std::move(on_found)));
}

void PieceServer::SetIdle(const ReaderKey& key, bool idle) {
  Reader& reader = readers_.at(key);
  if (std::exchange(reader.idle, idle) == idle) return;
  const auto give_up = Callback<absl::Status>([this, key](const absl::Status&) {
    if (readers_.contains(key) && readers_.at(key).idle) EndLease(key, /*complete=*/false);
  });
  deps_.versions.Send(&parts::Versions::SetIdle, reader.lease, idle ? give_up : nullptr);
}

void PieceServer::EndLease(const ReaderKey& key, bool complete) {
  const auto reader = readers_.extract(key);
  if (reader && reader.mapped().line) {
    relay_tree_.Leave(*reader.mapped().line, key.first, key.second, complete);
  }
}

void PieceServer::FindCopies(Request request, const wire::Supply& supply) {
  auto on_found = [this, request = std::move(request),
                   supply](absl::StatusOr<engine::Relayed> relayed) mutable {
    if (!relayed.ok()) return request.reply(relayed.status());
    request.model = relayed->model;
    if (const auto reader = readers_.find(request.reader);
        reader != readers_.end() && relayed->version) {
      reader->second.model = relayed->model;
      reader->second.version = *relayed->version;
    }
    request.offers.set_wait(relayed->wait);
    for (std::optional<engine::Relayed::Checked>& piece : relayed->pieces) {
      request.offers.add_offers()->set_declined(!piece);
      if (!piece) continue;
      const plan::PieceLocation location = {piece->slice.size_bytes, piece->slice.offset_bytes};
      Order::Base base = ReadBase(supply, request.offers.offers_size() - 1, location.size_bytes);
      base.copy = std::move(piece->base);
      request.orders.push_back({.copy = std::move(piece->slice),
                                .location = location,
                                .base = std::move(base),
                                .checksum = piece->checksum});
    }
    if (request.orders.empty()) return Offer(std::move(request), std::vector<Order>());
    FindPort(std::move(request), supply.port());
  };
  deps_.find_relayed(supply, Then<engine::Relayed>(std::move(on_found)));
}

void PieceServer::FindPort(Request request, const std::string& name) {
  deps_.fabric.Send(
      &fabric::Fabric::FindPort, name,
      Then<std::shared_ptr<Port>>([this, request = std::move(request)](auto port) mutable {
        if (!port.ok()) return request.reply(NoOffers(port.status()));
        request.port = *std::move(port);
        Register(std::move(request));
      }));
}

// The first time, this can take seconds, which must not be a compute worker's.
void PieceServer::Register(Request request) {
  const Work kind = WorkFor(request.orders, Work::kBlocking);
  if (kind != Work::kGpu && !request.port->info().pins_memory) return Enqueue(std::move(request));
  auto work = [gpus = deps_.gpus, port = request.port,
               orders = std::move(request.orders)]() mutable -> absl::StatusOr<std::vector<Order>> {
    RDMAD_RETURN_IF_ERROR(RegisterOrders(*gpus, port, orders));
    return std::move(orders);
  };
  Offload(kind, std::move(work),
          Then<std::vector<Order>>([this, request = std::move(request)](auto orders) mutable {
            if (!orders.ok()) return request.reply(NoOffers(orders.status()));
            request.orders = *std::move(orders);
            Enqueue(std::move(request));
          }));
}

void PieceServer::Enqueue(Request request) {
  uint64_t size_bytes = 0;
  for (const Order& order : request.orders) {
    size_bytes += order.location.size_bytes;
    if (order.NeedsSlot()) ++request.slots;
  }
  const auto queued = waiting_.insert(waiting_.end(), std::move(request));
  queued->patience = After(kQueuePatience, [this, queued] {
    queued->reply(NoOffers());
    waiting_.erase(queued);
  });
  if (throttle_.limits()) {
    queued->throttled = std::make_unique<Activity>(mailbox());
    throttle_.Take(queued->model, size_bytes,
                   queued->throttled->Then<void>([this, queued](const absl::Status&) {
                     queued->throttled.reset();
                     TryToStart(queued);
                   }));
  }
  TryToStart(queued);
}

void PieceServer::StartRequests() {
  for (auto next = waiting_.begin(); next != waiting_.end() && pool_.free_slots() > 0;) {
    TryToStart(next++);
  }
}

void PieceServer::TryToStart(std::list<Request>::iterator request) {
  if (request->throttled != nullptr || request->slots > pool_.free_slots()) return;
  if (FindBatch(*request) == nullptr) {
    request->reply(NoOffers());
  } else if (request->slots + CountSlotsOf(request->reader.first) <= kMaxSlotsOfNode) {
    request->patience.Cancel();
    Prepare(std::move(*request));
  } else {
    return;
  }
  waiting_.erase(request);
}

size_t PieceServer::CountSlotsOf(const std::string& node) const {
  size_t slots = 0;
  for (auto it = readers_.lower_bound({node, 0}); it != readers_.end() && it->first.first == node;
       ++it) {
    slots += it->second.slots;
  }
  return slots;
}

void PieceServer::Prepare(Request request) {
  SetSlots(request, request.slots);
  uint64_t size_bytes = 0;
  for (Order& order : request.orders) {
    const auto [size, in_place] = order.location;
    absl::StatusOr<Slice> slot = order.NeedsSlot() ? pool_.Take(size, order.pack_space) : Slice();
    if (!slot.ok()) return request.reply(slot.status());
    order.slot = *std::move(slot);
    order.slice = in_place ? Slice{order.segment(), *in_place, size} : order.slot;
    size_bytes += size;
  }
  // A port that pins may have yet to register the pool.
  const bool is_brief = size_bytes <= engine::kTinyBytes && !request.port->info().pins_memory;
  const Work kind = WorkFor(request.orders, is_brief ? Work::kBrief : Work::kCompute);
  auto work = [gpus = deps_.gpus, orders = std::move(request.orders),
               port = request.port]() mutable -> absl::StatusOr<std::vector<Order>> {
    RDMAD_RETURN_IF_ERROR(FulfilOrders(*gpus, *port, orders));
    return std::move(orders);
  };
  Offload(kind, std::move(work),
          Then<std::vector<Order>>([this, request = std::move(request)](auto orders) mutable {
            Offer(std::move(request), std::move(orders));
          }));
}

void PieceServer::Offer(Request request, absl::StatusOr<std::vector<Order>> orders) {
  Batch* batch = FindBatch(request);
  if (batch == nullptr || !orders.ok()) {
    return request.reply(NoOffers(orders.status()));
  }
  wire::Response response;
  wire::Offers& offers = *response.mutable_offers() = std::move(request.offers);
  uint64_t bytes = 0;
  uint64_t saved_bytes = 0;
  auto order = orders->begin();
  for (wire::Offers::Offer& offer : *offers.mutable_offers()) {
    if (offer.declined()) continue;
    *offer.mutable_slice() = fabric::ToWire(order->grant.remote);
    offer.set_checksum(order->checksum.value());
    if (order->host_staging) *offers.mutable_host_staging() = fabric::ToWire(*order->host_staging);
    if (order->delta_bytes) offer.set_delta_bytes(*order->delta_bytes);
    bytes += order->slice.size_bytes;
    saved_bytes += order->location.size_bytes - order->slice.size_bytes;
    ++order;
  }
  // One-sided reads cannot be counted as they happen.
  bytes_sent_ += bytes;
  readers_.at(request.reader).offered_bytes += bytes;
  if (bytes > 0) deps_.monitor.Send(&metrics::Monitor::OnSent, request.port->info().name, bytes);
  throttle_.Refund(request.model, saved_bytes);
  SetSlots(request, std::ranges::count_if(
                        *orders, [](const Order& kept) { return kept.slot.segment != nullptr; }));
  batch->orders = *std::move(orders);
  request.reply(std::move(response));
  if (batch->slots < request.slots) StartRequests();
}

void PieceServer::SetSlots(const Request& request, size_t slots) {
  size_t& of_reader = readers_.at(request.reader).slots;
  of_reader = of_reader - std::exchange(FindBatch(request)->slots, slots) + slots;
}

PieceServer::Batch* PieceServer::FindBatch(const Request& request) {
  const auto reader = readers_.find(request.reader);
  if (reader == readers_.end()) return nullptr;
  const auto batch = reader->second.batches.find(request.batch);
  return batch == reader->second.batches.end() ? nullptr : &batch->second;
}

}  // namespace rdmad::serve
