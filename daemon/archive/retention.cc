#include "daemon/archive/retention.h"

#include <algorithm>

#include "daemon/base/limits.h"
#include "transports/finding.h"

namespace rdmad::archive {
namespace {

// The newest `keep` persistent versions of each run, oldest first, back to the latest run that a
// trainer labelled. So a run that starts automatically deletes nothing from earlier runs.
std::vector<const Entry*> ListKept(const std::vector<Entry>& entries, const wire::Model& record) {
  std::vector<const Entry*> persistent;
  for (const Entry& entry : entries) {
    if (entry.record.ok() && entry.record->persistent() &&
        !catalog::WasRemoved(record, entry.id, entry.record->version().sequence())) {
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
    // Numbers can restart under one run name, if a catalog that had lost everything reused the
    // name.
    if (newest == nullptr || version.run() != newest->run() ||
        (entry->number >= kept.back()->number && version.life() != newest->life())) {
      if (newest != nullptr && !catalog::IsAutomatic(newest->run())) break;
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

// Restores enough of the version's life for its trainer to continue, if that is still running.
// Early records of format 1 have no life.
void RestoreLife(const wire::Version& version, wire::Model& record) {
  if (version.life() == 0) return;
  auto& lives = *record.mutable_lives();
  const auto known = std::ranges::find(lives, version.life(), &wire::Life::id);
  wire::Life& life = known == lives.end() ? *lives.Add() : *known;
  life.set_id(version.life());
  life.set_run(version.run());
  life.set_world_size(version.parts_size());
  life.set_commits(life.commits() + 1);
  life.set_persistent(true);
}

// Adds the version to the record. If it starts another run, earlier runs are fenced, and their
// versions remain only in the store.
void Relist(const wire::Version& version, wire::Model& record) {
  const bool goes_on = catalog::IsCurrentRun(record, version.run()) &&
                       (!record.has_highest() || version.number() > record.highest());
  if (!goes_on) {
    auto& runs = *record.mutable_runs();
    runs.erase(std::remove(runs.begin(), runs.end(), version.run()), runs.end());
    record.add_runs(version.run());
    record.clear_versions();
    record.clear_pins();
    record.clear_lives();
    record.clear_unreadable();
  }
  *record.add_versions() = version;
  record.set_highest(version.number());
  record.set_last_sequence(version.sequence());
  RestoreLife(version, record);
}

// Whether the version is a commit that the record has lost, as when all nodes that knew of it died.
bool IsLostCommit(const wire::Version& version, const wire::Model& record) {
  if (version.sequence() <= record.last_sequence() ||
      !catalog::CheckMayPush(record, version.run(), version.number()).ok()) {
    return false;
  }
  // A trainer that has yet to commit must not be fenced by what an earlier job left.
  return catalog::FindLife(record, version.life()) != nullptr ||
         (record.has_highest() && record.last_sequence() != 0);
}

// Takes a version that is readable again off the record's `unreadable` list. Returns whether it was
// on the list.
bool ForgetUnreadable(catalog::VersionId id, wire::Model& record) {
  auto& unreadable = *record.mutable_unreadable();
  const auto found =
      std::ranges::find(unreadable, static_cast<uint64_t>(id), &wire::Model::Unreadable::id);
  if (found == unreadable.end()) return false;
  unreadable.erase(found);
  return true;
}

// Reserves the numbers of unreadable versions. Such a folder reveals only its number and its date,
// and if the model has had other runs, the number may belong to one of those.
void NoteUnreadable(const std::vector<Entry>& entries, const Entry* newest, wire::Model& record) {
  const bool is_first_run = record.runs_size() == 1 && record.runs(0).empty();
  for (const Entry& entry : entries) {
    if (!entry.is_unreadable() || record.unreadable_size() == kMaxKeep) continue;
    const bool is_newer =
        newest == nullptr || entry.changed > newest->changed ||
        (entry.number > newest->number && (is_first_run || entry.changed == newest->changed));
    if (!is_newer && !is_first_run) continue;
    if (record.runs().empty()) record.add_runs("");
    wire::Model::Unreadable& added = *record.add_unreadable();
    added.set_number(entry.number);
    added.set_id(static_cast<uint64_t>(entry.id));
    if (is_newer) added.set_follows(record.last_sequence());
  }
}

}  // namespace

std::vector<disk::Path> ListDoomed(const std::vector<Entry>& entries, const wire::Model& record,
                                   const Sweep& sweep) {
  const std::vector<const Entry*> kept = ListKept(entries, record);
  const bool emptied_by_rm = record.versions().empty() && record.removed_through() > 0;
  const auto is_doomed = [&](const Entry& entry) {
    if (catalog::FindVersion(record, entry.id) != nullptr ||
        Finding::Of(entry.record.status()).problem == Problem::kStoreTooNew) {
      return false;
    }
    const uint64_t sequence = entry.record.ok() ? entry.record->version().sequence() : UINT64_MAX;
    if (catalog::WasRemoved(record, entry.id, sequence) || (emptied_by_rm && !entry.record.ok()))
      return true;
    if (sweep.busy.contains(entry.id)) return false;
    if (!entry.published) {
      // Another node may still be writing a version that was retired meanwhile.
      const bool never_committed = !record.has_highest() || entry.number > record.highest();
      return never_committed || entry.stale || sweep.finished.contains(entry.id);
    }
    // An unreadable version may be readable later, and may be the newest.
    return entry.record.ok() && std::ranges::count(kept, &entry) == 0;
  };
  std::vector<disk::Path> doomed;
  for (const Entry& entry : entries) {
    if (is_doomed(entry)) doomed.push_back(entry.path);
  }
  return doomed;
}

void Restore(const std::vector<Entry>& entries, wire::Model& record) {
  const bool is_new = record.runs().empty();
  const std::vector<const Entry*> kept = ListKept(entries, record);
  for (const Entry* entry : kept) {
    const wire::Version& version = entry->record->version();
    const bool is_mended =
        ForgetUnreadable(entry->id, record) && version.sequence() > record.last_sequence();
    if (is_mended) record.clear_highest();
    if (is_new || is_mended || IsLostCommit(version, record)) Relist(version, record);
    catalog::MarkDurable(record, version);
  }
  if (is_new && record.removed_through() == 0) {
    NoteUnreadable(entries, kept.empty() ? nullptr : kept.back(), record);
  }
  for (const wire::Model::Unreadable& taken : record.unreadable()) {
    record.set_highest(std::max(record.highest(), taken.number()));
  }
}

}  // namespace rdmad::archive
