#include "daemon/serve/order.h"

#include <algorithm>
#include <utility>

#include "daemon/engine/batches.h"
#include "daemon/engine/slot_pool.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "kernels/delta.h"

namespace rdmad::serve {
namespace {

// A port that reaches the GPU reads a piece in place, or from where it is packed on that GPU. For
// any other port, every piece is packed into host memory.
void RouteFromGpu(gpu::Gpus& gpus, const std::shared_ptr<Port>& port, Order& order) {
  const auto reach = [&]() -> absl::Status {
    RDMAD_RETURN_IF_ERROR(gpus.ladder().Reach(port, order.segment()));
    if (order.location.offset_bytes) return absl::OkStatus();
    const absl::StatusOr<SegmentRef> space =
        gpus.PackSpace(*order.segment()->gpu(), engine::SlotPool::kSizeBytes);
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

absl::Status Fill(gpu::Gpus& gpus, const Order& order) {
  if (order.location.offset_bytes) return absl::OkStatus();
  if (order.part == nullptr) return gpu::CopySlice(gpus, order.copy, order.slice);
  return parts::GatherPiece(gpus, *order.part->index, order.part->segment, order.cuts, order.slice);
}

absl::StatusOr<uint64_t> Hash(const Order& order) {
  if (order.checksum) return *order.checksum;
  if (!order.location.offset_bytes) return gpu::ChecksumOf(order.slice);
  if (const std::optional<uint64_t> known = order.part->memo->Find(order.slice)) return *known;
  RDMAD_ASSIGN_OR_RETURN(const uint64_t checksum, gpu::ChecksumOf(order.slice));
  order.part->memo->Add(order.slice, checksum);
  return checksum;
}

// Shared by the orders of a batch.
struct Scratch {
  std::vector<std::byte> base;
  std::vector<std::byte> delta;
};

// Leaves the order as it is if the piece must go whole.
void Shorten(Order& order, Scratch& scratch) {
  const Order::Base base = std::exchange(order.base, {});
  if (base.checksum == order.checksum) {
    order.slice = {};
    order.delta_bytes = 0;
    return;
  }
  if (base.segment() == nullptr) return;
  const absl::StatusOr<std::span<const std::byte>> before =
      base.part != nullptr
          ? parts::GatherOnHost(*base.part->index, base.part->segment, order.cuts, scratch.base)
          : gpu::ReadOnHost(base.copy, scratch.base);
  // The reader may have named any part, and one on a failed GPU is no reason to fail this one.
  if (!before.ok() || before->size() != order.slice.size_bytes) return;
  scratch.delta.resize(base.most_delta_bytes);
  if (const auto delta = EncodeDelta(*before, order.slice.bytes(), scratch.delta)) {
    std::copy_n(delta->data(), delta->size(), order.slot.data());
    order.slice = {order.slot.segment, order.slot.offset_bytes, delta->size()};
    order.delta_bytes = delta->size();
  }
}

}  // namespace

absl::StatusOr<std::vector<Order>> ParseOrders(const wire::Supply& supply,
                                               const parts::Lease& lease) {
  std::vector<Order> orders;
  for (const wire::Supply::Piece& piece : supply.pieces()) {
    if (piece.part() >= lease.parts.size()) return InvalidArgument("a piece names no leased part");
    Order& order = orders.emplace_back(Order{lease.parts[piece.part()], plan::Cuts::Read(piece)});
    RDMAD_ASSIGN_OR_RETURN(order.location, plan::LocatePiece(*order.part->index, order.cuts));
    order.base = ReadBase(supply, static_cast<int>(orders.size()) - 1, order.location.size_bytes);
  }
  return orders;
}

Order::Base ReadBase(const wire::Supply& supply, int index, uint64_t piece_bytes) {
  if (supply.bases().empty() || !supply.bases(index).has_checksum()) return {};
  return {supply.bases(index).checksum(),
          piece_bytes * std::min(supply.most_delta_percent(), engine::kMostDeltaPercent) / 100};
}

Work WorkFor(const std::vector<Order>& orders, Work on_host) {
  const auto is_on_gpu = [](const Order& order) {
    const SegmentRef& base = order.base.segment();
    return order.segment()->gpu() != nullptr || (base != nullptr && base->gpu() != nullptr);
  };
  return std::ranges::any_of(orders, is_on_gpu) ? Work::kGpu : on_host;
}

absl::Status RegisterOrders(gpu::Gpus& gpus, const std::shared_ptr<Port>& port,
                            std::vector<Order>& orders) {
  for (Order& order : orders) {
    if (order.segment()->gpu() != nullptr && order.base.segment() != nullptr) {
      order.location.offset_bytes.reset();  // The CPU compares it.
    } else if (order.segment()->gpu() != nullptr) {
      RouteFromGpu(gpus, port, order);
    } else if (order.location.offset_bytes) {
      RDMAD_RETURN_IF_ERROR(port->Register(order.segment()));
    }
  }
  return absl::OkStatus();
}

absl::Status FulfilOrders(gpu::Gpus& gpus, Port& port, std::vector<Order>& orders) {
  Scratch scratch;
  for (Order& order : orders) {
    RDMAD_RETURN_IF_ERROR(Fill(gpus, order));
    RDMAD_ASSIGN_OR_RETURN(order.checksum, Hash(order));
    Shorten(order, scratch);
    if (order.slice.segment != order.slot.segment) order.slot = {};
    if (order.slice.size_bytes == 0) continue;
    RDMAD_ASSIGN_OR_RETURN(order.grant, port.Expose(order.slice));
  }
  return absl::OkStatus();
}

}  // namespace rdmad::serve
