#include "daemon/serve/outbox.h"

#include <algorithm>
#include <utility>

#include "daemon/engine/tuning.h"
#include "daemon/fabric/messages.h"

namespace rdmad::serve {
namespace {

// A batch's slots are freed together. Small batches let them be refilled while the next is read.
constexpr int kSlotsOfBatch = 4;

// How many of the throttle's turns may be cleared before the reader asks for them: enough for a
// long round trip.
constexpr int kTurnsAhead = 25;

}  // namespace

Outbox::Outbox(std::shared_ptr<Mailbox> owner, engine::Throttle& throttle, ModelKey model,
               std::function<void()> on_cleared)
    : Activity(std::move(owner)),
      throttle_(throttle),
      model_(std::move(model)),
      on_cleared_(std::move(on_cleared)) {}

void Outbox::Add(std::vector<Ready> ready) {
  for (Ready& piece : ready) {
    const bool must_wait = throttle_.limits() && piece.wire_bytes > 0;
    (must_wait ? throttled_ : cleared_).push_back(std::move(piece));
  }
  AskThrottle();
}

void Outbox::AskThrottle() {
  const uint64_t turn_bytes = throttle_.turn_bytes();
  if (asking_ || throttled_.empty() || cleared_bytes_ > kTurnsAhead * turn_bytes) return;
  size_t count = 0;
  uint64_t bytes = 0;
  while (count < throttled_.size() && bytes < turn_bytes) bytes += throttled_[count++].wire_bytes;
  asking_ = true;
  throttle_.Take(model_, bytes, Then<void>([this, count, bytes](const absl::Status&) {
                   asking_ = false;
                   const auto end = throttled_.begin() + static_cast<ptrdiff_t>(count);
                   std::move(throttled_.begin(), end, std::back_inserter(cleared_));
                   throttled_.erase(throttled_.begin(), end);
                   cleared_bytes_ += bytes;
                   AskThrottle();
                   on_cleared_();
                 }));
}

void Outbox::Write(wire::Offers& answer) {
  while (!cleared_.empty()) WriteBatch(*answer.add_batches());
  cleared_bytes_ = 0;
  AskThrottle();
}

void Outbox::WriteBatch(wire::Offers::Batch& batch) {
  const auto is_standing = [this](const Ready& piece) {
    return piece.region == nullptr || std::ranges::count(standing_, piece.region) > 0;
  };
  std::vector<RegionRef> regions;
  if (std::ranges::all_of(cleared_, is_standing)) regions = standing_;
  for (int slots = 0; !cleared_.empty(); cleared_.pop_front()) {
    const Ready& piece = cleared_.front();
    const auto region = std::ranges::find(regions, piece.region) - regions.begin();
    if (piece.region != nullptr && std::cmp_equal(region, regions.size())) {
      if (piece.region->is_slot && ++slots > kSlotsOfBatch) break;
      wire::Offers::Region& written = *batch.add_regions();
      for (const auto& [rail, grant] : regions.emplace_back(piece.region)->grants) {
        written.add_rails(static_cast<uint32_t>(rail));
        *written.add_slices() = fabric::ToWire(grant.remote);
      }
    }
    batch.add_pieces(piece.index);
    batch.add_checksums(piece.checksum);
    batch.add_in_regions(static_cast<uint32_t>(region));
    batch.add_offsets(piece.offset_bytes);
    batch.add_delta_bytes(piece.delta_bytes ? static_cast<int32_t>(*piece.delta_bytes) : -1);
    if (piece.delta_bytes) continue;
    if (offered_.size() <= piece.index) offered_.resize(piece.index + 1);
    offered_[piece.index] = {piece.region, piece.offset_bytes, piece.wire_bytes, piece.checksum};
  }
  const auto stays = [](const RegionRef& region) { return !region->is_slot; };
  if (std::ranges::all_of(regions, stays)) {
    standing_ = std::move(regions);
    return;
  }
  std::erase_if(regions, stays);
  batch.set_id(++batches_);
  slots_[batches_] = std::move(regions);
}

std::optional<Outbox::Offered> Outbox::Find(uint32_t piece) const {
  const RegionRef region = piece < offered_.size() ? offered_[piece].region.lock() : nullptr;
  if (region == nullptr) return std::nullopt;
  const Entry& entry = offered_[piece];
  return Offered{region->slice.Part(entry.offset_bytes, entry.size_bytes), entry.checksum};
}

}  // namespace rdmad::serve
