// The part of the Catalog actor that drops what nobody needs any more (BOUNDED).

#include <algorithm>
#include <utility>

#include "daemon/catalog/catalog.h"
#include "daemon/catalog/group_keys.h"

namespace rdmad::catalog {
namespace {

// A topic is dropped within two of these after its last use. It must exceed kCatchUpPatience.
constexpr absl::Duration kPruneInterval = absl::Seconds(5);
constexpr absl::Duration kSweepInterval = absl::Minutes(1);

bool WasResetLongAgo(const wire::Model& record, uint64_t now_micros) {
  return WasResetBefore(record, now_micros - std::min(now_micros, kRemovalMemoryMicros));
}

}  // namespace

// Stops following the topics that this node has no more use for.
void Catalog::Prune() {
  prune_ = After(kPruneInterval, [this] { Prune(); });
  for (auto& [key, list] : watchers_) {
    std::erase_if(list, [](const Watcher& watcher) { return watcher.reply.abandoned(); });
  }
  std::erase_if(watchers_, [](const auto& entry) { return entry.second.empty(); });
  if (!mirror_.connection().ok()) return;

  std::vector<std::string> idle = topics_.TakeIdle();
  for (auto next = groups_.begin(); next != groups_.end();) {
    auto& [key, use] = *next;
    const Model& model = ModelAt(key);
    // Keep a record that this node has changed. If its ranks have left, this may be the only node
    // that can tell a restarted catalog about that.
    const bool is_witness = use.changed && model.view.record->revision() != 0;
    if (std::exchange(use.recent, false) || is_witness || watchers_.contains(key) ||
        model.being_written || !model.updates.empty()) {
      ++next;
      continue;
    }
    idle.push_back(GroupTopic(key));
    models_.erase(key);
    next = groups_.erase(next);
  }
  mirror_.Unfollow(idle);
}

// Only the member whose name sorts first deletes old records from the store.
void Catalog::Sweep() {
  sweep_ = After(kSweepInterval, [this] { Sweep(); });
  if (!Health().ok() || stored_members_.empty()) return;
  std::erase_if(models_, [](const auto& entry) {
    const auto& [key, model] = entry;
    return key.group.empty() && !model.being_written && model.updates.empty() &&
           model.view.record->revision() == 0 && model.view.rosters->all.empty() &&
           model.announcements.empty();
  });
  if (stored_members_.begin()->first != deps_.self.node()) return deserted_since_.clear();
  const auto scan = [this](absl::string_view prefix, void (Catalog::*sweep)(const Entries&)) {
    mirror_.Scan(std::string(prefix),
                 Then<Entries>([this, sweep](const absl::StatusOr<Entries>& found) {
                   if (found.ok() && Health().ok()) (this->*sweep)(*found);
                 }));
  };
  scan(kGroupTopics, &Catalog::SweepGroups);
  if (std::ranges::any_of(models_, [this](const auto& entry) { return IsDueToGo(entry.second); })) {
    scan(kPartTopics, &Catalog::SweepModels);
  }
}

bool Catalog::IsDueToGo(const Model& model) const {
  return model.view.key.group.empty() && !model.being_written && model.updates.empty() &&
         WasResetLongAgo(*model.view.record, deps_.clock.NowMicros());
}

void Catalog::SweepModels(const Entries& parts) {
  for (const auto& [key, model] : models_) {
    if (!IsDueToGo(model) || !Under(parts, PartTopic(key)).empty()) continue;
    wire::Write deletion;
    deletion.set_key(FormatKey(key));
    mirror_.CompareAndSwap(std::move(deletion), {});
  }
}

// Ranks whose nodes have died never leave their group, so a group is also deleted once all its
// nodes have been away for long enough.
void Catalog::SweepGroups(const Entries& groups) {
  std::map<ModelKey, absl::Time> before = std::exchange(deserted_since_, {});
  for (const auto& [text, entry] : groups) {
    const auto parsed = ParseKey(text);
    const auto* key = std::get_if<ModelKey>(&parsed);
    if (key == nullptr || FormatKey(*key) != text) continue;
    const ModelRecord record = ReadGroup(groups, *key);
    if (record == nullptr) continue;
    bool is_due = WasResetLongAgo(*record, deps_.clock.NowMicros());
    const auto has_left = [this](const wire::Group::Member& rank) {
      return members_->HasLeft(rank.node());
    };
    const auto& ranks = record->group().members();
    if (!ranks.empty() && std::ranges::all_of(ranks, has_left)) {
      const absl::Time since = deserted_since_[*key] =
          before.try_emplace(*key, Now()).first->second;
      is_due = Now() - since >= absl::Microseconds(kRemovalMemoryMicros);
    }
    if (!is_due) continue;
    wire::Write deletion = WriteGroup(groups, *key, nullptr);
    deletion.set_if_revision(entry.revision);
    mirror_.WriteBlind(std::move(deletion));
  }
}

}  // namespace rdmad::catalog
