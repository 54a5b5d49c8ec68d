#include "daemon/disk/retention.h"

#include <algorithm>

#include "transports/finding.h"

namespace rdmad::disk {

std::vector<const Entry*> ListKept(const std::vector<Entry>& entries) {
  std::vector<const Entry*> readable;
  for (const Entry& entry : entries) {
    if (entry.record.ok()) readable.push_back(&entry);
  }
  std::ranges::sort(readable, std::greater(), [](const Entry* e) { return e->record->sequence(); });
  std::vector<const Entry*> kept;
  for (const Entry* entry : readable) {
    const wire::Version& newest = readable.front()->record->version();
    const bool follows = kept.empty() || (entry->record->version().run() == newest.run() &&
                                          entry->number < kept.back()->number);
    if (follows && std::cmp_less(kept.size(), std::max(newest.keep(), 1))) kept.push_back(entry);
  }
  std::ranges::reverse(kept);
  return kept;
}

std::vector<Path> ListDoomed(const std::vector<Entry>& entries, const wire::Model& record,
                             const Sweep& sweep) {
  const std::vector<const Entry*> kept = ListKept(entries);
  const auto is_doomed = [&](const Entry& entry) {
    if (FindVersion(record, entry.id) != nullptr) return false;
    if (entry.published && Finding::Of(entry.record.status()).problem == Problem::kStoreTooNew) {
      return false;
    }
    if (sweep.after_removal) return true;
    const bool busy = sweep.busy.contains(entry.id);
    if (!entry.published) return !busy;
    // One that cannot be read just now may be readable again later, and may be all there is.
    if (!entry.record.ok()) return !kept.empty() && entry.number < kept.front()->number;
    return std::ranges::count(kept, &entry) == 0 || (!entry.record->persistent() && !busy);
  };
  std::vector<Path> doomed;
  for (const Entry& entry : entries) {
    if (is_doomed(entry)) doomed.push_back(entry.path);
  }
  return doomed;
}

void Restore(const std::vector<Entry>& entries, wire::Model& record) {
  if (!record.runs().empty()) return;
  for (const Entry* entry : ListKept(entries)) {
    if (!entry->record->persistent()) continue;
    const wire::Version& version = *record.add_versions() = entry->record->version();
    if (record.runs().empty()) record.add_runs(version.run());
    record.set_highest(version.number());
  }
}

}  // namespace rdmad::disk
