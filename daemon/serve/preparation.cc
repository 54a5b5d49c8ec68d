#include "daemon/serve/preparation.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "kernels/delta.h"

namespace rdmad::serve {
namespace {

// Each step is made for all orders before the next, so that a GPU hashes them in one launch.
class Preparer {
 public:
  Preparer(gpu::Gpus& gpus, Preparation job)
      : gpus_(gpus), job_(std::move(job)), used_bytes_(job_.slots.size()) {}

  Prepared Run() && {
    absl::Status result = CheckSource();
    if (absl::IsDataLoss(result)) return {.damage = result};
    if (result.ok()) result = Fill();
    if (result.ok()) result = Hash();
    if (!result.ok()) return {.obstacle = Obstacle{0, result}};
    for (Item& item : items_) Shorten(item);
    Offer();
    return std::move(prepared_);
  }

 private:
  struct Item {
    Order* order;
    Slice bytes;  // What will be offered.
    std::optional<size_t> slot;
    std::optional<uint32_t> delta_bytes;
    bool is_left = false;
  };

  // Only a part's pieces can lack a checksum. One that is read in place is hashed once for all.
  absl::Status CheckSource() {
    const parts::PartRef& part = job_.origin.part;
    if (part == nullptr) return absl::OkStatus();
    std::vector<Slice> ranges;
    for (Order& order : job_.orders) {
      if (!order.checksum && order.offset_bytes) {
        order.checksum = part->memo->Find({job_.segment, *order.offset_bytes, order.size_bytes});
      }
      if (order.checksum || part->block_checksums.empty()) continue;
      RDMAD_RETURN_IF_ERROR(ListRanges(*part, order.piece->cuts, ranges));
    }
    return CheckBlocks(*part, ranges, job_.started);
  }

  absl::Status Fill() {
    for (Order& order : job_.orders) {
      Item& item = items_.emplace_back(
          Item{&order, {job_.segment, order.offset_bytes.value_or(0), order.size_bytes}});
      if (!job_.IsCopied(order)) continue;
      item.slot = FindRoom(order.size_bytes);
      const Slice source = std::exchange(item.bytes, Use(item.slot.value(), order.size_bytes));
      RDMAD_RETURN_IF_ERROR(order.offset_bytes
                                ? gpu::CopySlice(gpus_, source, item.bytes)
                                : GatherPiece(gpus_, *job_.origin.part, *order.piece, item.bytes));
    }
    return absl::OkStatus();
  }

  absl::Status Hash() {
    for (const bool copied : {false, true}) {
      std::vector<Item*> unhashed;
      std::vector<Slice> slices;
      for (Item& item : items_) {
        if (item.order->checksum || item.slot.has_value() != copied) continue;
        slices.push_back(unhashed.emplace_back(&item)->bytes);
      }
      RDMAD_ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, gpu::ChecksumsOf(slices));
      for (size_t i = 0; i < unhashed.size(); ++i) {
        unhashed[i]->order->checksum = checksums[i];
        if (!copied) job_.origin.part->memo->Add(slices[i], checksums[i]);
      }
    }
    return absl::OkStatus();
  }

  // Leaves the item as it is if the piece must go whole.
  void Shorten(Item& item) {
    const Order& order = *item.order;
    if (!job_.TriesDelta(order) || item.bytes.segment->gpu() != nullptr) return;
    const uint64_t most_bytes = order.size_bytes * job_.most_delta_percent / 100;
    const std::optional<size_t> slot = item.slot ? item.slot : FindRoom(most_bytes);
    item.is_left = !slot;
    if (!slot) return;

    // A base on a GPU that has failed is no reason to fail this version.
    const parts::PartRef base_part = job_.origin.base_part.lock();
    const Slice base = FindBase(job_.origin, order);
    absl::StatusOr<std::span<const std::byte>> before = std::span<const std::byte>();
    if (base.segment != nullptr) {
      before = gpu::ReadOnHost(base, base_buffer_);
    } else if (base_part != nullptr) {
      before = GatherOnHost(*base_part, order.piece->cuts, base_buffer_);
    }
    if (!before.ok() || before->size() != order.size_bytes) return;

    // A piece that is in a slot gives its place to its delta, once that is whole.
    if (item.slot) delta_buffer_.resize(most_bytes);
    const auto delta =
        EncodeDelta(*before, item.bytes.bytes(),
                    item.slot ? delta_buffer_ : Free(*slot).bytes().first(most_bytes));
    if (!delta) return;
    if (item.slot) std::ranges::copy(*delta, item.bytes.data());
    item.bytes = item.slot ? item.bytes.Part(0, delta->size()) : Use(*slot, delta->size());
    item.slot = slot;
    item.delta_bytes = delta->size();
  }

  void Offer() {
    std::vector<RegionRef> regions(job_.slots.size());
    for (Item& item : items_) {
      Order& order = *item.order;
      if (item.is_left) {
        prepared_.left.push_back(std::move(order));
      } else if (order.is_unchanged() || item.bytes.size_bytes == 0) {
        prepared_.ready.push_back(Ready::Unchanged(order));
      } else if (!item.slot) {
        prepared_.ready.push_back(Ready::InPlace(order, job_.in_place));
      } else {
        const Slice& slot = job_.slots[*item.slot];
        RegionRef& region = regions[*item.slot];
        if (region == nullptr) {
          region = Expose(job_.ports, job_.slot_rails, slot.Part(0, used_bytes_[*item.slot]),
                          /*is_slot=*/true, prepared_.obstacle);
        }
        if (region == nullptr) return prepared_.ready.clear();
        prepared_.ready.push_back({order.index, order.checksum.value(), item.delta_bytes, region,
                                   item.bytes.offset_bytes - slot.offset_bytes,
                                   item.bytes.size_bytes});
      }
    }
  }

  // The slots fill in order.
  std::optional<size_t> FindRoom(uint64_t size_bytes) {
    while (filling_ < job_.slots.size() && Free(filling_).size_bytes < size_bytes) ++filling_;
    return filling_ < job_.slots.size() ? std::optional(filling_) : std::nullopt;
  }
  Slice Free(size_t slot) const {
    const uint64_t start = RoundUp(used_bytes_[slot], kSlotAlignmentBytes);
    return job_.slots[slot].Part(start, job_.slots[slot].size_bytes - start);
  }
  Slice Use(size_t slot, uint64_t size_bytes) {
    Slice used = Free(slot).Part(0, size_bytes);
    used_bytes_[slot] = RoundUp(used_bytes_[slot], kSlotAlignmentBytes) + size_bytes;
    return used;
  }

  gpu::Gpus& gpus_;
  Preparation job_;
  std::vector<Item> items_;
  std::vector<uint64_t> used_bytes_;  // By slot.
  size_t filling_ = 0;
  std::vector<std::byte> base_buffer_;
  std::vector<std::byte> delta_buffer_;
  Prepared prepared_;
};

}  // namespace

bool Preparation::TriesDelta(const Order& order) const {
  return most_delta_percent > 0 && HasBase(origin, order);
}

Prepared Prepare(gpu::Gpus& gpus, Preparation job) { return Preparer(gpus, std::move(job)).Run(); }

}  // namespace rdmad::serve
