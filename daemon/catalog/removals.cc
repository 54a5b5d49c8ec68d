#include "daemon/catalog/removals.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <utility>

#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/base/log.h"
#include "transports/disk/files.h"

namespace rdmad::catalog {
namespace {

constexpr size_t kRecordsRemembered = 4096;
constexpr uint64_t kMaxRemovalLogBytes = 8 * kMiB;

// A missing or damaged file is not an error. It only means that fewer removals are known.
wire::RemovalLog ReadRemovalLog(const std::string& path) {
  wire::RemovalLog log;
  const absl::StatusOr<disk::File> file = disk::File::Open(path);
  if (file.ok() && !log.ParseFromString(file->ReadAll(kMaxRemovalLogBytes).value_or(""))) {
    log.Clear();
  }
  return log;
}

// No fsync: like the socket beside it, the file need not survive a reboot.
absl::Status WriteRemovalLog(const std::string& path, const wire::RemovalLog& log) {
  const std::string bytes = log.SerializeAsString();
  const std::string temporary = path + ".partial";
  RDMAD_ASSIGN_OR_RETURN(disk::File file, disk::File::Create(temporary));
  RDMAD_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(bytes))));
  return rename(temporary.c_str(), path.c_str()) == 0 ? absl::OkStatus()
                                                      : ErrnoError(errno, "rename");
}

}  // namespace

Removals::Removals(const Dependencies& deps) : Activity(deps.catalog.mailbox()), deps_(deps) {
  if (deps.removal_log.empty()) return;
  const wire::RemovalLog log = ReadRemovalLog(deps.removal_log);
  for (const Entry& entry : log.entries()) Note(entry);
}

ModelRecord Removals::Amend(const ModelRecord& record) {
  if (record->removed_through() != 0 || !record->removed().empty()) {
    Entry seen;
    seen.set_origin(record->origin());
    seen.set_removed_through(record->removed_through());
    *seen.mutable_removed() = record->removed();
    Note(seen);
  }
  const auto found = by_origin_.find(record->origin());
  if (found == by_origin_.end()) return record;
  const Entry& known = *found->second;

  std::vector<VersionId> revived;
  for (const wire::Version& version : record->versions()) {
    if (version.sequence() <= known.removed_through() ||
        std::ranges::count(known.removed(), static_cast<uint64_t>(IdOf(version))) > 0) {
      revived.push_back(IdOf(version));
    }
  }
  if (revived.empty() && record->removed_through() == known.removed_through()) return record;

  auto amended = std::make_shared<wire::Model>(*record);
  amended->set_revision(record->revision() + 1);
  amended->set_removed_through(known.removed_through());
  for (const VersionId id : revived) RemoveVersion(*amended, id);
  if (record->last_sequence() < known.removed_through()) Reset(*amended, known.removed_through());
  return amended;
}

void Removals::Note(const Entry& seen) {
  if (seen.origin() == 0) return;
  const auto [found, is_new] = by_origin_.try_emplace(seen.origin());
  if (is_new) found->second = entries_.emplace(entries_.end());
  entries_.splice(entries_.end(), entries_, found->second);
  Entry& known = *found->second;
  known.set_origin(seen.origin());
  known.set_removed_through(std::max(known.removed_through(), seen.removed_through()));
  auto& removed = *known.mutable_removed();
  for (const uint64_t id : seen.removed()) {
    if (std::ranges::count(removed, id) > 0) continue;
    if (removed.size() >= 2 * kMaxKeep) removed.erase(removed.begin());
    removed.Add(id);
  }
  if (entries_.size() <= kRecordsRemembered) return;
  by_origin_.erase(entries_.front().origin());
  entries_.pop_front();
}

void Removals::Save(Reply<void> reply) {
  if (deps_.removal_log.empty()) return reply(absl::OkStatus());
  waiters_.push_back(std::move(reply));
  Write();
}

void Removals::Write() {
  if (waiters_.empty() || std::exchange(writing_, true)) return;
  wire::RemovalLog log;
  log.mutable_entries()->Add(entries_.begin(), entries_.end());
  const std::string& path = deps_.removal_log;
  Offload(
      Work::kBlocking, [path, log = std::move(log)] { return WriteRemovalLog(path, log); },
      Then<void>(
          [this, path, told = std::exchange(waiters_, {})](const absl::Status& saved) mutable {
            if (!saved.ok())
              LogWarning("cannot note a removal in %s: %s", Quote(path), saved.message());
            for (Reply<void>& waiter : told) waiter(saved);
            writing_ = false;
            Write();
          }));
}

}  // namespace rdmad::catalog
