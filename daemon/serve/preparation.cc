#include "daemon/serve/preparation.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/parts/gather.h"
#include "daemon/serve/slot_filler.h"
#include "kernels/delta.h"

namespace rdmad::serve {
namespace {

// A delta first gets room for 1/10 of its piece. With 2% of elements changed, it needs 2 to 4%.
constexpr uint64_t kBytesPerDeltaByte = 10;

class Preparer {
 public:
  explicit Preparer(Preparation job) : job_(std::move(job)), slots_(job_) {}

  Prepared Run() && {
    absl::Status result = CheckSource();
    if (absl::IsDataLoss(result)) return {.damage = result};
    if (result.ok()) result = Fill();
    if (!result.ok()) return {.obstacle = Obstacle{0, result}};
    Hash();
    for (Item& item : items_) Shorten(item);
    Offer();
    return std::move(prepared_);
  }

 private:
  struct Item {
    Order* order;
    Slice bytes;  // The whole piece.
    std::optional<SlotFiller::Room> room;
    std::optional<uint32_t> delta_bytes;
    bool is_left = false;
  };

  absl::Status CheckSource() {
    std::set<size_t> due;
    for (Order& order : job_.orders) {
      RDMAD_ASSIGN_OR_RETURN(const std::vector<size_t> blocks, FindBlocksToCheck(job_, order));
      due.insert(blocks.begin(), blocks.end());
    }
    if (due.empty()) return absl::OkStatus();
    return CheckBlocks(*job_.origin.part, {due.begin(), due.end()}, job_.started);
  }

  absl::Status Fill() {
    for (Order& order : job_.orders) {
      Item& item = items_.emplace_back(Item{&order});
      if (order.offset_bytes) {
        RDMAD_ASSIGN_OR_RETURN(item.bytes,
                               job_.buffer->ReadAtHome(*order.offset_bytes, order.size_bytes));
      }
      if (!order.needs_slot()) continue;
      item.room = slots_.Find(order.size_bytes);
      slots_.Use(item.room.value());
      const Slice source = std::exchange(item.bytes, item.room.value().slice);
      if (order.offset_bytes) {
        std::ranges::copy(source.bytes(), item.bytes.data());
      } else {
        RDMAD_RETURN_IF_ERROR(GatherAtHome(*job_.origin.part, order.piece->cuts, item.bytes));
      }
    }
    return absl::OkStatus();
  }

  void Hash() {
    std::vector<Order*> unhashed;
    std::vector<Slice> slices;
    for (const Item& item : items_) {
      if (item.order->checksum) continue;
      unhashed.push_back(item.order);
      slices.push_back(item.bytes);
    }
    const std::vector<uint64_t> checksums = gpu::ChecksumsOf(slices);
    for (size_t i = 0; i < unhashed.size(); ++i) NoteChecksum(job_, *unhashed[i], checksums[i]);
  }

  // Replaces the piece with a delta. Leaves the item unchanged if the piece must be sent whole.
  void Shorten(Item& item) {
    const Order& order = *item.order;
    if (!job_.TriesDelta(order)) return;
    const uint64_t most_bytes = job_.MostDeltaBytes(order);
    std::optional<SlotFiller::Room> room = item.room ? item.room : slots_.Find(most_bytes);
    item.is_left = !room;
    if (!room) return;

    // A base on a GPU that has failed is no reason to fail this version.
    const parts::PartRef base_part = job_.origin.base_part.lock();
    const memory::BufferRange base = FindBase(job_.origin, order);
    std::span<const std::byte> before;
    if (base.buffer != nullptr) {
      if (const absl::StatusOr<Slice> at_home = base.ReadAtHome(); at_home.ok()) {
        before = at_home->bytes();
      }
    } else if (base_part != nullptr) {
      before = ReadPiece(*base_part, order.piece->cuts, base_buffer_).value_or(before);
    }
    if (before.size() != order.size_bytes) return;

    // A piece that is in a slot is overwritten by its delta, once the delta is complete.
    if (item.room) delta_buffer_.resize(most_bytes);
    const auto delta =
        EncodeDelta(before, item.bytes.bytes(), item.room ? delta_buffer_ : room->slice.bytes());
    if (!delta) return;
    item.delta_bytes = delta->size();
    if (item.room) {
      std::ranges::copy(*delta, item.bytes.data());
      return;
    }
    room->slice.size_bytes = delta->size();
    slots_.Use(*room);
    item.room = std::move(room);
  }

  void Offer() {
    for (Item& item : items_) {
      Order& order = *item.order;
      if (item.is_left) {
        prepared_.left.push_back(std::move(order));
      } else if (order.is_unchanged() || item.delta_bytes == 0U) {
        prepared_.ready.push_back(Ready::Unchanged(order));
      } else if (!item.room) {
        prepared_.ready.push_back(Ready::InPlace(order));
      } else {
        slots_.Offer(order, *item.room, item.delta_bytes, prepared_);
        if (prepared_.obstacle) return;
      }
    }
  }

  Preparation job_;
  SlotFiller slots_;
  std::vector<Item> items_;
  std::vector<std::byte> base_buffer_;
  std::vector<std::byte> delta_buffer_;
  Prepared prepared_;
};

}  // namespace

bool Preparation::TriesDelta(const Order& order) const {
  return kind != Kind::kOnGpu && most_delta_percent > 0 && HasBase(origin, order);
}

uint64_t Preparation::RoomFor(const Order& order) const {
  const uint64_t likely_bytes = CeilDiv(order.size_bytes, kBytesPerDeltaByte);
  if (kind == Kind::kDeltasOnGpu) return std::min(likely_bytes, MostDeltaBytes(order));
  if (order.needs_slot()) return order.size_bytes;
  return TriesDelta(order) ? likely_bytes : 0;
}

absl::StatusOr<std::vector<size_t>> FindBlocksToCheck(const Preparation& job, Order& order) {
  const parts::PartRef& part = job.origin.part;
  if (!order.checksum && order.offset_bytes) {
    order.checksum =
        part->memo->Find({part->buffer->home(), *order.offset_bytes, order.size_bytes});
  }
  if (order.checksum || part->block_checksums.empty()) return std::vector<size_t>();
  std::vector<parts::Range> ranges;
  RDMAD_RETURN_IF_ERROR(ListRanges(*part, order.piece->cuts, ranges));
  return ListUncheckedBlocks(*part, ranges, job.started);
}

void NoteChecksum(const Preparation& job, Order& order, uint64_t checksum) {
  order.checksum = checksum;
  if (!order.offset_bytes) return;
  job.origin.part->memo->Add({job.buffer->home(), *order.offset_bytes, order.size_bytes}, checksum);
}

Prepared PrepareOnHost(Preparation job) { return Preparer(std::move(job)).Run(); }

}  // namespace rdmad::serve
