#include "daemon/pull/copy_cache.h"

#include <algorithm>

namespace rdmad::pull {

std::vector<VersionCopyRef> CopyCache::Find(catalog::VersionId version) const {
  std::vector<VersionCopyRef> found;
  for (const Entry& entry : entries_) {
    if (entry.version != version) continue;
    if (VersionCopyRef copy = entry.copy.lock()) found.push_back(std::move(copy));
  }
  return found;
}

std::vector<VersionCopyRef> CopyCache::FindBases(const FoundVersion& found,
                                                 uint64_t signature) const {
  std::vector<VersionCopyRef> bases;
  for (const Entry& entry : entries_) {
    if (entry.model != found.model || entry.version == catalog::IdOf(found.version)) continue;
    if (VersionCopyRef copy = entry.copy.lock()) bases.push_back(std::move(copy));
  }
  std::ranges::stable_sort(bases, std::greater(), [signature](const VersionCopyRef& base) {
    return std::pair(base->found().version.sequence(), base->signature() == signature);
  });
  return bases;
}

std::map<catalog::VersionId, std::set<uint64_t>> CopyCache::ListCopies(
    const ModelKey& model) const {
  std::map<catalog::VersionId, std::set<uint64_t>> copies;
  for (const Entry& entry : entries_) {
    if (entry.model == model && entry.kept != nullptr && entry.relayable &&
        !entry.kept->table()->withdrawn()) {
      copies[entry.version].insert(entry.kept->signature());
    }
  }
  return copies;
}

std::set<catalog::VersionId> CopyCache::ListFetches(const ModelKey& model) const {
  std::set<catalog::VersionId> versions;
  for (const Entry& entry : entries_) {
    const VersionCopyRef copy = entry.model == model ? entry.copy.lock() : nullptr;
    if (copy != nullptr && !copy->done()) versions.insert(entry.version);
  }
  return versions;
}

CopyCache::Turn CopyCache::FindTurn(catalog::VersionId version) const {
  const auto found = turns_.find(version);
  return found == turns_.end() ? nullptr : found->second.lock();
}

CopyCache::Turn CopyCache::TakeTurn(catalog::VersionId version) {
  std::erase_if(turns_, [](const auto& entry) { return entry.second.expired(); });
  const auto turn = std::make_shared<Turn::element_type>();
  turns_[version] = turn;
  return turn;
}

void CopyCache::Add(const VersionCopyRef& copy) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.copy.expired(); });
  entries_.push_back({copy->found().model, catalog::IdOf(copy->found().version), copy});
  on_change_(copy->found().model);
  // This is also answered if the copy is cancelled.
  copy->WhenDone(Reply<void>(
      [tell = on_change_, model = copy->found().model](const absl::Status&) { tell(model); }));
}

void CopyCache::Keep(const VersionCopy& copy) {
  const auto entry =
      std::ranges::find(entries_, &copy, [](const Entry& e) { return e.copy.lock().get(); });
  const auto record = records_.find(entry->model);
  // The version may have retired since the reader found it, and then nothing would ever drop this
  // copy.
  if (entry->kept != nullptr || record == records_.end() ||
      catalog::FindVersion(*record->second, entry->version) == nullptr) {
    return;
  }
  entry->kept = entry->copy.lock();
  entry->relayable = copy.HasRelayable();
  on_change_(entry->model);
}

// A retired copy that is still in use can still be found, since peers may be reading it.
bool CopyCache::OnModelChanged(const catalog::ModelView& view) {
  if (std::exchange(records_[view.key], view.record) == view.record) return false;
  bool changed = false;
  for (Entry& entry : entries_) {
    if (entry.model != view.key || catalog::FindVersion(*view.record, entry.version) != nullptr)
      continue;
    changed = std::exchange(entry.kept, nullptr) != nullptr || changed;
  }
  if (view.record->versions().empty()) records_.erase(view.key);
  if (changed) on_change_(view.key);
  return changed;
}

std::vector<CopyCache::Idle> CopyCache::ListIdle() const {
  std::vector<Idle> idle;
  for (const Entry& entry : entries_) {
    if (!entry.idle()) continue;
    const Segment& segment = *entry.kept->buffer()->home();
    idle.push_back({entry.model, entry.version, segment.id(), segment.size_bytes()});
  }
  return idle;
}

void CopyCache::EvictIfIdle(uint64_t segment) {
  for (Entry& entry : entries_) {
    if (!entry.idle() || entry.kept->buffer()->home()->id() != segment) continue;
    entry.kept.reset();
    on_change_(entry.model);
  }
}

}  // namespace rdmad::pull
