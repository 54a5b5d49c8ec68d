#include "daemon/transfer/staging_cache.h"

namespace rdmad {

std::vector<StagingRef> StagingCache::Find(VersionId version) const {
  std::vector<StagingRef> found;
  for (const Entry& entry : entries_) {
    if (entry.version != version) continue;
    if (StagingRef staging = entry.staging.lock()) found.push_back(std::move(staging));
  }
  return found;
}

void StagingCache::Add(const FoundVersion& found, const StagingRef& staging) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.staging.expired(); });
  // The version may have retired since the reader found it, and nothing would then drop this.
  const VersionId version = IdOf(found.version);
  if (FindVersion(*records_.at(found.model), version) == nullptr) return;
  entries_.push_back({found.model, version, staging});
}

void StagingCache::Keep(const Staging& staging) {
  for (Entry& entry : entries_) {
    if (entry.staging.lock().get() == &staging) entry.kept = entry.staging.lock();
  }
}

bool StagingCache::OnModelChanged(const ModelView& view) {
  if (std::exchange(records_[view.key], view.record) == view.record) return false;
  return 0 < std::erase_if(entries_, [&](const Entry& entry) {
           return entry.model == view.key && FindVersion(*view.record, entry.version) == nullptr;
         });
}

std::vector<std::pair<uint64_t, uint64_t>> StagingCache::ListIdle(
    const std::optional<std::string>& gpu) const {
  std::vector<std::pair<uint64_t, uint64_t>> idle;
  for (const Entry& entry : entries_) {
    if (entry.idle() && (!gpu || *gpu == entry.kept->segment()->gpu_uuid()))
      idle.emplace_back(entry.kept->segment()->id(), entry.kept->segment()->size_bytes());
  }
  return idle;
}

void StagingCache::EvictIfIdle(uint64_t segment) {
  std::erase_if(entries_, [segment](const Entry& entry) {
    return entry.idle() && entry.kept->segment()->id() == segment;
  });
}

}  // namespace rdmad
