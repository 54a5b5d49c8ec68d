#include "daemon/serve/gpu_preparation.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "daemon/serve/slot_filler.h"

namespace rdmad::serve {
namespace {

class GpuPreparer {
 public:
  GpuPreparer(gpu::Gpus& gpus, Preparation job)
      : gpus_(gpus), job_(std::move(job)), extents_(job_.buffer->Hold()), slots_(job_) {}

  Prepared Run() && {
    absl::Status result;
    for (Order& order : job_.orders) result.Update(Add(order));
    if (result.ok() && !items_.empty()) result = RunBatch();
    if (absl::IsDataLoss(result)) return {.damage = result};
    if (!result.ok()) return {.obstacle = Obstacle{0, result}};
    return std::move(prepared_);
  }

 private:
  struct Item {
    Order* order;
    Slice piece;
    // For the piece if it needs a slot, or else for its delta.
    std::optional<SlotFiller::Room> room;
  };

  bool makes_deltas() const { return job_.kind == Preparation::Kind::kDeltasOnGpu; }

  absl::Status Add(Order& order) {
    RDMAD_ASSIGN_OR_RETURN(const bool added, TryToAdd(order));
    if (!added) Leave(order, /*for_cpu=*/true);
    return absl::OkStatus();
  }

  // Returns false if the GPU cannot reach some of the order's bytes.
  absl::StatusOr<bool> TryToAdd(Order& order) {
    if (extents_.on_gpu == nullptr)
      return false;  // It has been dropped since the order was routed.
    RDMAD_ASSIGN_OR_RETURN(const std::vector<size_t> blocks, FindBlocksToCheck(job_, order));
    const auto is_on_gpu = [this](size_t block) {
      const auto [offset_bytes, size_bytes] = BlockOf(*job_.origin.part, block);
      return extents_.IsOnGpu(offset_bytes, size_bytes);
    };
    if (!std::ranges::all_of(blocks, is_on_gpu)) return false;

    Item item = {&order, {extents_.on_gpu, order.offset_bytes.value_or(0), order.size_bytes}};
    if (makes_deltas()) {
      if (!AddDelta(item)) return false;
    } else if (order.needs_slot()) {
      RDMAD_ASSIGN_OR_RETURN(const bool packs, AddPacking(item));
      if (!packs) return false;
    }
    if (item.room) slots_.Use(*item.room);
    if (!order.checksum) batch_.hashed.push_back(item.piece);
    blocks_.insert(blocks.begin(), blocks.end());
    items_.push_back(std::move(item));
    return true;
  }

  absl::StatusOr<bool> AddPacking(Item& item) {
    const Order& order = *item.order;
    item.room = slots_.Find(order.size_bytes);
    const Slice& slot = item.room.value().slice;
    if (order.offset_bytes) {
      batch_.copies.push_back({item.piece, slot});
      return true;
    }
    item.piece = slot;
    return GatherOnGpu(gpus_, *job_.origin.part, extents_, *order.piece, slot, batch_);
  }

  bool AddDelta(Item& item) {
    const Gpu& gpu = *extents_.on_gpu->gpu();
    const memory::BufferRange range = FindBase(job_.origin, *item.order);
    if (range.buffer == nullptr) return false;
    const absl::StatusOr<Slice> base = range.ReadFrom(gpu);
    item.room = slots_.Find(job_.RoomFor(*item.order));
    if (!base.ok() || gpu::AddressFor(gpus_, gpu, *base) == nullptr ||
        gpu::AddressFor(gpus_, gpu, item.room.value().slice) == nullptr) {
      return false;
    }
    batch_.encodings.push_back({*base, item.piece, item.room.value().slice});
    return true;
  }

  absl::Status RunBatch() {
    const size_t hashed_pieces = batch_.hashed.size();
    const std::vector<size_t> blocks(blocks_.begin(), blocks_.end());
    for (const size_t block : blocks) {
      const auto [offset_bytes, size_bytes] = BlockOf(*job_.origin.part, block);
      batch_.hashed.push_back(extents_.Find(offset_bytes, size_bytes));
    }
    RDMAD_ASSIGN_OR_RETURN(const auto results, gpu::Run(gpus_, *extents_.on_gpu->gpu(), batch_));
    if (!blocks.empty()) {
      RDMAD_RETURN_IF_ERROR(CompareBlocks(*job_.origin.part, blocks,
                                          std::span(results.checksums).subspan(hashed_pieces),
                                          job_.started));
    }
    size_t next_checksum = 0;
    for (size_t i = 0; i < items_.size() && !prepared_.obstacle; ++i) {
      Order& order = *items_[i].order;
      if (!order.checksum) NoteChecksum(job_, order, results.checksums[next_checksum++]);
      makes_deltas() ? OfferDelta(items_[i], results.delta_bytes[i]) : OfferWhole(items_[i]);
    }
    return absl::OkStatus();
  }

  void OfferWhole(const Item& item) {
    const Order& order = *item.order;
    if (order.is_unchanged()) return prepared_.ready.push_back(Ready::Unchanged(order));
    if (!item.room) return prepared_.ready.push_back(Ready::InPlace(order));
    slots_.Offer(order, *item.room, std::nullopt, prepared_);
  }

  void OfferDelta(const Item& item, uint64_t delta_bytes) {
    Order& order = *item.order;
    if (delta_bytes == 0) return prepared_.ready.push_back(Ready::Unchanged(order));
    if (delta_bytes <= item.room.value().slice.size_bytes) {
      return slots_.Offer(order, item.room.value(), static_cast<uint32_t>(delta_bytes), prepared_);
    }
    // The delta did not fit its room. If it is still worth sending, which is rare, the CPU makes
    // it.
    const bool is_worth_making = delta_bytes <= job_.MostDeltaBytes(order);
    if (!is_worth_making) order.base_checksum.reset();
    Leave(order, /*for_cpu=*/is_worth_making);
  }

  void Leave(Order& order, bool for_cpu) {
    order.is_for_cpu = for_cpu;
    prepared_.left.push_back(std::move(order));
  }

  gpu::Gpus& gpus_;
  Preparation job_;
  const memory::Extents extents_;
  SlotFiller slots_;
  std::vector<Item> items_;
  std::set<size_t> blocks_;
  gpu::SliceBatch batch_;
  Prepared prepared_;
};

}  // namespace

Prepared PrepareOnGpu(gpu::Gpus& gpus, Preparation job) {
  return GpuPreparer(gpus, std::move(job)).Run();
}

}  // namespace rdmad::serve
