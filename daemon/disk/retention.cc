#include "daemon/disk/retention.h"

#include <algorithm>

#include "transports/finding.h"

namespace rdmad::disk {
namespace {

// The newest persistent version, and as many earlier ones of its run as it keeps. Oldest first.
std::vector<const Entry*> ListKept(const std::vector<Entry>& entries, const wire::Model& record) {
  std::vector<const Entry*> persistent;
  for (const Entry& entry : entries) {
    if (entry.record.ok() && entry.record->persistent() &&
        !WasRemoved(record, entry.id, entry.record->version().sequence())) {
      persistent.push_back(&entry);
    }
  }
  std::ranges::sort(persistent, std::greater(),
                    [](const Entry* entry) { return entry->record->version().sequence(); });
  std::vector<const Entry*> kept;
  for (const Entry* entry : persistent) {
    const wire::Version& newest = persistent.front()->record->version();
    const bool follows = kept.empty() || (entry->record->version().run() == newest.run() &&
                                          entry->number < kept.back()->number);
    if (follows && std::cmp_less(kept.size(), std::max(newest.keep(), 1))) kept.push_back(entry);
  }
  std::ranges::reverse(kept);
  return kept;
}

}  // namespace

std::vector<Path> ListDoomed(const std::vector<Entry>& entries, const wire::Model& record,
                             const Sweep& sweep) {
  const std::vector<const Entry*> kept = ListKept(entries, record);
  const bool emptied_by_rm = record.versions().empty() && record.removed_through() > 0;
  const auto is_doomed = [&](const Entry& entry) {
    if (FindVersion(record, entry.id) != nullptr ||
        Finding::Of(entry.record.status()).problem == Problem::kStoreTooNew) {
      return false;
    }
    const uint64_t sequence = entry.record.ok() ? entry.record->version().sequence() : UINT64_MAX;
    if (WasRemoved(record, entry.id, sequence) || (emptied_by_rm && !entry.record.ok()))
      return true;
    if (sweep.busy.contains(entry.id)) return false;
    if (!entry.published) {
      // Another node may still be writing a version that was retired under it.
      const bool never_committed = !record.has_highest() || entry.number > record.highest();
      return never_committed || entry.stale || sweep.finished.contains(entry.id);
    }
    // One that cannot be read just now may be readable again later, and may be all there is.
    if (!entry.record.ok()) return !kept.empty() && entry.number < kept.front()->number;
    return std::ranges::count(kept, &entry) == 0;
  };
  std::vector<Path> doomed;
  for (const Entry& entry : entries) {
    if (is_doomed(entry)) doomed.push_back(entry.path);
  }
  return doomed;
}

void Restore(const std::vector<Entry>& entries, wire::Model& record) {
  if (!record.runs().empty()) return;
  for (const Entry* entry : ListKept(entries, record)) {
    const wire::Version& version = *record.add_versions() = entry->record->version();
    if (record.runs().empty()) record.add_runs(version.run());
    record.set_highest(version.number());
    record.set_last_sequence(version.sequence());
  }
}

}  // namespace rdmad::disk
