#include "daemon/parts/retired_parts.h"

#include <algorithm>
#include <utility>

#include "daemon/parts/versions.h"

namespace rdmad::parts {
namespace {

// Covers the jitter of a reader that was only just too late.
constexpr absl::Duration kLingerMargin = absl::Milliseconds(100);

// How long a model keeps lingering after a late reader. A distant group needs this long to agree on
// its next target.
constexpr absl::Duration kLatenessLifetime = absl::Seconds(10);

}  // namespace

void RetiredParts::Add(PartRef part, const wire::Version* version, absl::Time now) {
  const uint64_t id = part->id;
  Entry& entry = entries_[id] = Entry{part->model, part->version, now};
  due_.emplace(now + kLongestLinger, id);

  const auto late = lateness_.find(entry.model);
  if (late == lateness_.end() || !late->second.repeated || now >= late->second.until) return;
  entry.part = std::move(part);
  if (version != nullptr) entry.version = std::make_unique<wire::Version>(*version);
  due_.emplace(now + late->second.linger, id);
}

PartRef RetiredParts::ClaimPart(uint64_t id, absl::Time now) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return nullptr;
  CountLateReader(entry->second, now);
  return entry->second.part;
}

const wire::Version* RetiredParts::ClaimVersion(const ModelKey& model, uint64_t number,
                                                absl::Time now) {
  const wire::Version* found = nullptr;
  for (const auto& [id, entry] : entries_) {
    if (entry.number != number || entry.model != model) continue;
    CountLateReader(entry, now);
    if (entry.version == nullptr) continue;
    // Two runs may have that number.
    if (found == nullptr || found->sequence() < entry.version->sequence())
      found = entry.version.get();
  }
  return found;
}

void RetiredParts::Forget(const ModelKey& model) {
  std::erase_if(entries_, [&](const auto& entry) { return entry.second.model == model; });
  lateness_.erase(model);
}

std::optional<absl::Time> RetiredParts::Expire(absl::Time now) {
  std::erase_if(lateness_, [now](const auto& late) { return now >= late.second.until; });
  for (; !due_.empty() && due_.begin()->first <= now; due_.erase(due_.begin())) {
    const auto entry = entries_.find(due_.begin()->second);
    if (entry == entries_.end()) continue;
    entry->second.part.reset();
    entry->second.version.reset();
    if (now >= entry->second.retired + kLongestLinger) entries_.erase(entry);
  }
  return due_.empty() ? std::nullopt : std::optional(due_.begin()->first);
}

std::vector<PartRef> RetiredParts::ListLingering() const {
  std::vector<PartRef> parts;
  for (const auto& [id, entry] : entries_) {
    if (entry.part != nullptr) parts.push_back(entry.part);
  }
  return parts;
}

// A single miss may be chance, such as a first plan or a stall. So lingering, which costs the
// trainer memory, starts only with a second version.
void RetiredParts::CountLateReader(const Entry& entry, absl::Time now) {
  const absl::Duration needed =
      std::min((2 * (now - entry.retired)) + kLingerMargin, kLongestLinger);
  const auto [found, is_new] = lateness_.try_emplace(entry.model);
  Lateness& late = found->second;
  if (is_new || now >= late.until) late = {.first_number = entry.number};
  late.repeated = late.repeated || entry.number != late.first_number;
  // Readers that need less than half of the current linger time do not prolong it.
  if (2 * needed >= late.linger) late.until = now + kLatenessLifetime;
  late.linger = std::max(late.linger, needed);
}

}  // namespace rdmad::parts
