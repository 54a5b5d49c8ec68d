#include "daemon/memory/arena.h"

#include <algorithm>
#include <utility>

namespace rdmad::memory {
namespace {

constexpr size_t kMaxSpares = 1024;

// A training loop leaves about one version's worth of spares between steps. If spares exceed the
// lent bytes, those older than this are left over from something else, and are dropped.
constexpr absl::Duration kSurplusLifetime = absl::Minutes(10);

// A spare may be up to 1/8 larger than the request.
uint64_t MostBytesFor(uint64_t size_bytes) { return size_bytes + (size_bytes / 8); }

bool Fits(const Segment& segment, uint64_t least_bytes, uint64_t most_bytes) {
  return segment.size_bytes() >= least_bytes && segment.size_bytes() <= most_bytes;
}

}  // namespace

Arena::Arena(uint64_t budget_bytes, size_t max_spares)
    : budget_bytes_(budget_bytes), max_spares_(std::min(max_spares, kMaxSpares)) {}

SegmentRef Arena::TakeSpare(uint64_t size_bytes, uint64_t affinity) {
  return TakeSpare(size_bytes, MostBytesFor(size_bytes), affinity);
}

SegmentRef Arena::TakeSpare(uint64_t least_bytes, uint64_t most_bytes, uint64_t affinity) {
  // Prefer a spare with the same affinity, then the tightest fit, then the most recently used.
  const auto cost = [&](const Spare& spare) {
    return std::pair(spare.affinity != affinity, spare.segment->size_bytes());
  };
  auto best = spares_.end();
  for (auto it = spares_.begin(); it != spares_.end(); ++it) {
    if (!Fits(*it->segment, least_bytes, most_bytes)) continue;
    if (best == spares_.end() || cost(*it) <= cost(*best)) best = it;
  }
  if (best == spares_.end()) return nullptr;
  lent_bytes_ += best->segment->size_bytes();
  ++lent_count_;
  return Remove(best);
}

Arena::Segments Arena::Reserve(uint64_t size_bytes) {
  lent_bytes_ += size_bytes;
  ++lent_count_;
  Segments dropped;
  while (spare_bytes_ > room_bytes()) dropped.push_back(Remove(spares_.begin()));
  return dropped;
}

void Arena::Release(uint64_t size_bytes) {
  lent_bytes_ -= size_bytes;
  --lent_count_;
}

void Arena::TakeBack(SegmentRef segment, uint64_t affinity, absl::Time now) {
  Release(segment->size_bytes());
  AddSpare(std::move(segment), affinity, now);
}

bool Arena::HasRoomForSpare(uint64_t size_bytes) const {
  return spares_.size() < max_spares_ && spare_bytes_ + size_bytes <= room_bytes();
}

void Arena::AddSpare(SegmentRef segment, uint64_t affinity, absl::Time now) {
  spare_bytes_ += segment->size_bytes();
  spares_.push_back({std::move(segment), now, affinity});
}

std::optional<absl::Time> Arena::surplus_due() const {
  if (spares_.size() > max_spares_) return absl::InfinitePast();
  if (spare_bytes_ > lent_bytes_) return spares_.front().since + kSurplusLifetime;
  return std::nullopt;
}

Arena::Segments Arena::DropSurplus(absl::Time now) {
  Segments dropped;
  while (surplus_due().value_or(absl::InfiniteFuture()) <= now) {
    dropped.push_back(Remove(spares_.begin()));
  }
  return dropped;
}

Arena::Segments Arena::DropSpares() {
  Segments dropped;
  while (!spares_.empty()) dropped.push_back(Remove(spares_.begin()));
  return dropped;
}

Arena::Segments Arena::DropSpare(uint64_t id) {
  const auto spare = std::ranges::find(spares_, id, [](const Spare& s) { return s.segment->id(); });
  return spare == spares_.end() ? Segments() : Segments{Remove(spare)};
}

bool Arena::HasOwnSpare(uint64_t size_bytes, uint64_t affinity) const {
  return std::ranges::any_of(spares_, [&](const Spare& spare) {
    return spare.affinity == affinity && Fits(*spare.segment, size_bytes, MostBytesFor(size_bytes));
  });
}

bool Arena::HasSpare(uint64_t id) const {
  return std::ranges::any_of(spares_,
                             [id](const Spare& spare) { return spare.segment->id() == id; });
}

void Arena::Report(metrics::StatusReport::Memory& report) const {
  report.set_budget_bytes(budget_bytes_);
  report.set_used_bytes(lent_bytes_);
  report.set_free_bytes(spare_bytes_);
  report.set_segments(lent_count_ + spares_.size());
}

SegmentRef Arena::Remove(std::list<Spare>::iterator spare) {
  SegmentRef segment = std::move(spare->segment);
  spares_.erase(spare);
  spare_bytes_ -= segment->size_bytes();
  return segment;
}

}  // namespace rdmad::memory
