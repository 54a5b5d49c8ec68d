#include "daemon/disk/retention.h"

#include <algorithm>

#include "transports/finding.h"

namespace rdmad::disk {
namespace {

// The newest persistent version of each run, and as many earlier ones as it keeps, back to the last
// run that had a label: one that starts by itself deletes nothing. Oldest first.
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
  const wire::Version* newest = nullptr;  // Of the run at hand.
  int room = 0;
  for (const Entry* entry : persistent) {
    const wire::Version& version = entry->record->version();
    // Numbers start again where a catalog that had lost everything gave out the same name.
    if (newest == nullptr || version.run() != newest->run() ||
        (entry->number >= kept.back()->number && version.life() != newest->life())) {
      if (newest != nullptr && !IsAutomatic(newest->run())) break;
      newest = &version;
      room = std::max(version.keep(), 1);
    } else if (entry->number >= kept.back()->number) {
      continue;
    }
    if (room-- > 0) kept.push_back(entry);
  }
  std::ranges::reverse(kept);
  return kept;
}

// Enough for its trainer to go on, if that is still there. Format 1 at first had no lives.
void RestoreLife(const wire::Version& version, wire::Model& record) {
  if (version.life() == 0) return;
  if (record.lives().empty() || record.lives().rbegin()->id() != version.life()) record.add_lives();
  wire::Life& life = *record.mutable_lives()->rbegin();
  life.set_id(version.life());
  life.set_run(version.run());
  life.set_world_size(version.parts_size());
  life.set_commits(life.commits() + 1);
  life.set_persistent(true);
}

}  // namespace

std::vector<Path> ListDoomed(const std::vector<Entry>& entries, const wire::Model& record,
                             const Sweep& sweep) {
  const std::vector<const Entry*> kept = ListKept(entries, record);
  // Otherwise a folder's number does not say how old it is.
  const bool is_one_run = !kept.empty() && record.runs_size() <= 1;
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
    if (!entry.record.ok()) return is_one_run && entry.number < kept.front()->number;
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
    const wire::Version& version = entry->record->version();
    // Earlier runs are fenced, and their versions stay only in the store.
    if (!IsCurrentRun(record, version.run()) || version.number() <= record.highest()) {
      auto& runs = *record.mutable_runs();
      runs.erase(std::remove(runs.begin(), runs.end(), version.run()), runs.end());
      record.add_runs(version.run());
      record.clear_versions();
      record.clear_lives();
    }
    *record.add_versions() = version;
    record.set_highest(version.number());
    record.set_last_sequence(version.sequence());
    RestoreLife(version, record);
  }
}

}  // namespace rdmad::disk
