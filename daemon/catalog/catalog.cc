#include "daemon/catalog/catalog.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/group_keys.h"
#include "daemon/rpc/other_user.h"

namespace rdmad::catalog {
namespace {

// After this a read goes ahead on what the mirror has: an outage must not stop a pull.
constexpr absl::Duration kCatchUpPatience = absl::Seconds(1);

// Whether the model was removed so long ago that its record should not be written back. Using half
// of kRemovalMemoryMicros allows for nodes' clocks to differ by the other half.
bool IsForgotten(const wire::Model& record, uint64_t now_micros) {
  return WasResetBefore(record, now_micros - std::min(now_micros, kRemovalMemoryMicros / 2));
}

// Whether a group's stored record, if older than the known one, was rolled back within one catalog.
// That happens only when etcd is restored from a backup. The etcd store detects restores from the
// shared keys alone, so it can miss one that affects only a group.
bool HasGoneBack(const wire::Model& stored, const wire::Model& known) {
  return known.has_group() && stored.origin() == known.origin() &&
         stored.catalog() == known.catalog();
}

bool HaveSameRanks(const wire::Group& one, const wire::Group& other) {
  constexpr auto kId = &wire::Group::Member::subscription;
  return std::ranges::equal(one.members(), other.members(), {}, kId, kId);
}

}  // namespace

Catalog::Catalog(const Dependencies& deps, std::unique_ptr<KeyValueStore> store,
                 Listeners listeners)
    : Actor(deps.catalog),
      deps_(deps),
      listeners_(std::move(listeners)),
      removals_(deps_),
      strays_(deps_, members_,
              [this](const ModelKey& key) {
                ++serial_;
                PublishMembers();
                PublishModels({key});
              }),
      mirror_(mailbox(), std::move(store),
              {.on_changed = std::bind_front(&Catalog::OnMirrorChanged, this),
               .on_flushed = std::bind_front(&Catalog::OnFlushed, this)}) {
  *member_.mutable_process() = deps.self;
  member_.set_address(deps.address);
  listeners_.on_start();
  Prune();
  Sweep();
}

void Catalog::Read(const ModelKey& key, Reply<ModelView> reply) {
  AfterCatchUp(key, [this, key, reply = std::move(reply)](bool caught_up) mutable {
    reply(ViewOf(key, caught_up));
  });
}

void Catalog::ListSealedAttempts(const ModelKey& key, Reply<std::vector<wire::Attempt>> reply) {
  mirror_.Scan(PartTopic(key), std::move(reply).From<Entries>([](const Entries& parts) {
    std::vector<wire::Attempt> attempts;
    for (const auto& [name, entry] : parts) {
      if (const auto part = Decode<wire::SealedPart>(&entry.value)) {
        attempts.push_back(part->attempt());
      }
    }
    return attempts;
  }));
}

void Catalog::NextChange(const ModelKey& key, uint64_t seen_serial, Reply<ModelView> reply) {
  UseGroup(key);
  if (ModelView view = ViewOf(key); view.serial != seen_serial) return reply(std::move(view));
  Enlist(watchers_[key], {seen_serial, std::move(reply)}, &Watcher::reply);
}

// Answers one key's watchers if its view has changed, and returns the iterator to the next key.
Catalog::Watchers::iterator Catalog::Wake(Watchers::iterator watchers) {
  const ModelView view = ViewOf(watchers->first);
  std::vector<Watcher>& list = watchers->second;
  for (Watcher& watcher : list) {
    if (watcher.seen_serial != view.serial) watcher.reply(view);
  }
  std::erase_if(list, [](const Watcher& watcher) { return !watcher.reply.pending(); });
  return list.empty() ? watchers_.erase(watchers) : std::next(watchers);
}

void Catalog::Follow(const std::string& topic, bool afresh, std::function<void(TopicNews)> tell,
                     Reply<void> ended) {
  topics_.Add(topic, afresh, std::move(tell), std::move(ended));
}

void Catalog::UseGroup(const ModelKey& key) {
  if (key.group.empty()) return;
  groups_[key].recent = true;
  mirror_.Follow(GroupTopic(key));
}

void Catalog::Update(const ModelKey& key, Change change, absl::Time deadline,
                     Reply<ModelRecord> reply) {
  // An update stays queued only while its reply is pending, so it needs a reply even if nobody
  // waits.
  if (!reply.pending()) reply = Reply<ModelRecord>([](const absl::StatusOr<ModelRecord>&) {});
  UseGroup(key);
  if (!key.group.empty()) groups_.at(key).changed = true;
  Model& model = ModelAt(key);
  PendingUpdate& update =
      model.updates.emplace_back(PendingUpdate{std::move(change), std::move(reply)});
  update.deadline = At(deadline, [this, &update, &model] {
    const absl::Status health = Health();
    update.reply(DeadlineExceeded("timed out on the catalog%s%s", health.ok() ? "" : ": ",
                                  health.message()));
    WriteNext(model);
  });
  WriteNext(model);
}

void Catalog::Announce(const ModelKey& key, const wire::SealedPart& part) {
  Model& model = ModelAt(key);
  model.announcements.push_back({part});
  AnnounceNext(model);
}

void Catalog::Withdraw(const ModelKey& key, uint64_t part) {
  Model& model = ModelAt(key);
  model.announcements.remove_if(
      [part](const Announcement& next) { return next.part.id() == part; });
  mirror_.Maintain(FormatKey(PartKey{key, part}), std::nullopt);
  AnnounceNext(model);
}

void Catalog::AnnounceNext(Model& model) {
  std::set<int> busy_ranks;
  for (auto next = model.announcements.begin(); next != model.announcements.end();) {
    const std::string key = FormatKey(PartKey{model.view.key, next->part.id()});
    if (!busy_ranks.contains(next->part.rank()) && !std::exchange(next->sent, true)) {
      mirror_.Maintain(key, next->part.SerializeAsString());
    }
    if (next->sent && mirror_.IsFlushed(key)) {
      next = model.announcements.erase(next);
    } else {
      busy_ranks.insert(next->part.rank());
      ++next;
    }
  }
}

void Catalog::SetHolding(const ModelKey& key, const std::string& holding) {
  mirror_.Maintain(FormatKey(HoldingKey{key, deps_.self.node()}),
                   holding.empty() ? std::nullopt : std::optional(holding));
}

void Catalog::SetVote(const VoteKey& key, const std::string& vote) {
  mirror_.Maintain(FormatKey(key), vote.empty() ? std::nullopt : std::optional(vote));
}

void Catalog::SetRoster(const ModelKey& key, const wire::Roster& roster, Reply<void> reply) {
  Model& model = ModelAt(key);
  RostersByNode rosters = model.view.rosters->all;
  std::optional<std::string> value;
  if (roster.has_node()) {
    rosters[deps_.self.node()] = std::make_shared<wire::Roster>(roster);
    value = roster.SerializeAsString();
  } else {
    rosters.erase(deps_.self.node());
  }
  model.view.rosters = std::make_shared<Rosters>(std::move(rosters));
  mirror_.Maintain(FormatKey(RosterKey{key, deps_.self.node()}), std::move(value));
  std::erase_if(model.roster_waiters, std::mem_fn(&Reply<void>::abandoned));
  if (reply.pending()) model.roster_waiters.push_back(std::move(reply));
  ConfirmRoster(model);
  ++serial_;
  PublishModels({key});
}

void Catalog::ConfirmRoster(Model& model) {
  if (!mirror_.IsFlushed(FormatKey(RosterKey{model.view.key, deps_.self.node()}))) return;
  for (Reply<void>& waiter : std::exchange(model.roster_waiters, {})) waiter(absl::OkStatus());
}

void Catalog::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_waiting_for(Printable(Health().message()));
  reply(std::move(report));
}

void Catalog::OnMirrorChanged(const std::set<std::string>& keys) {
  ++serial_;
  bool members_changed = keys.empty() || !mirror_.settled();
  std::set<ModelKey> changed;
  std::map<ModelKey, std::vector<std::string>> rosters;
  for (const std::string& text : keys) {
    const auto key = ParseKey(text);
    if (const auto* member = std::get_if<MemberKey>(&key)) {
      ReadMember(*member);
      members_changed = true;
    } else if (const auto* model = std::get_if<ModelKey>(&key)) {
      if (model->group.empty() || mirror_.IsLoaded(GroupTopic(*model))) changed.insert(*model);
    } else if (const auto* roster = std::get_if<RosterKey>(&key)) {
      if (roster->node == deps_.self.node()) {
        ConfirmRoster(ModelAt(roster->model));
      } else {
        rosters[roster->model].push_back(roster->node);
      }
    }
  }
  for (const ModelKey& key : changed) ReadRecord(ModelAt(key));
  for (const auto& [key, nodes] : rosters) {
    ReadRosters(ModelAt(key), nodes);
    changed.insert(key);
  }

  if (members_changed) PublishMembers();
  PublishModels(changed);
  topics_.OnMirrorChanged(keys);
  if (members_changed) OnHealthChanged();
}

void Catalog::OnFlushed(const std::string& text) {
  const auto key = ParseKey(text);
  if (const auto* part = std::get_if<PartKey>(&key)) {
    if (const auto model = models_.find(part->model); model != models_.end()) {
      AnnounceNext(model->second);
    }
  } else if (const auto* roster = std::get_if<RosterKey>(&key)) {
    if (const auto model = models_.find(roster->model); model != models_.end()) {
      ConfirmRoster(model->second);
    }
  }
}

void Catalog::PublishModels(const std::set<ModelKey>& changed) {
  for (const ModelKey& key : changed) {
    ModelAt(key).view.serial = serial_;
    if (key.group.empty()) listeners_.on_model(ViewOf(key));
    WriteNext(ModelAt(key));
  }
  if (members_serial_ == serial_) {
    for (auto next = watchers_.begin(); next != watchers_.end();) next = Wake(next);
    return;
  }
  for (const ModelKey& key : changed) {
    // A model's groups sort right after the model, and their views change when the model's does.
    const auto is_affected = [&](const ModelKey& other) {
      return other.name_space == key.name_space && other.model == key.model &&
             (key.group.empty() || other.group == key.group);
    };
    auto next = watchers_.lower_bound(key);
    while (next != watchers_.end() && is_affected(next->first)) next = Wake(next);
  }
}

void Catalog::ReadMember(const MemberKey& key) {
  const auto member = Decode<wire::Member>(mirror_.Find(FormatKey(key)));
  if (member != nullptr && member->process().node() == key.node) {
    stored_members_[key.node] = *member;
  } else {
    stored_members_.erase(key.node);
  }
}

void Catalog::ReadRecord(Model& model) {
  const ModelKey& key = model.view.key;
  ModelRecord stored = key.group.empty() ? Decode<wire::Model>(mirror_.Find(FormatKey(key)))
                                         : ReadGroup(mirror_.entries(), key);
  if (stored == nullptr || !IsWellFormed(*stored)) stored = std::make_shared<wire::Model>();
  // A decision by the current catalog stands, even against a longer history from before its
  // restart. So does the current catalog's deletion of a record.
  const uint64_t catalog = mirror_.catalog_id();
  const bool was_deleted = stored->revision() == 0 && model.seen_in_catalog == catalog;
  if (stored->revision() != 0) model.seen_in_catalog = catalog;
  model.needs_restoring =
      (stored->catalog() != catalog || HasGoneBack(*stored, *model.view.record)) && !was_deleted &&
      stored->revision() < model.view.record->revision() &&
      !IsForgotten(*model.view.record, deps_.clock.NowMicros());
  if (model.needs_restoring) return;
  model.view.record = key.group.empty() ? removals_.Amend(stored) : stored;
  model.needs_restoring = model.view.record != stored;
}

void Catalog::ReadRosters(Model& model, const std::vector<std::string>& nodes) {
  RostersByNode rosters = model.view.rosters->all;
  for (const std::string& node : nodes) {
    auto roster = Decode<wire::Roster>(mirror_.Find(FormatKey(RosterKey{model.view.key, node})));
    if (roster != nullptr && roster->node().node() == node) {
      rosters[node] = std::move(roster);
    } else {
      rosters.erase(node);
    }
  }
  model.view.rosters = std::make_shared<Rosters>(std::move(rosters));
}

void Catalog::PublishMembers() {
  auto members = std::make_shared<Members>(
      Members{stored_members_, strays_.List(), mirror_.settled(), mirror_.catalog_id()});
  if (!members->settled)
    members->by_name.insert(members_->by_name.begin(), members_->by_name.end());
  members_ = std::move(members);
  members_serial_ = serial_;
  listeners_.on_members(members_);
  LogMembers();
}

void Catalog::LogMembers() {
  if (!members_->settled) return;
  const MembersRef before = std::exchange(logged_members_, members_);
  if (before == nullptr) return;
  for (const auto& [node, member] : before->by_name) {
    if (members_->IsListed(member.process())) continue;
    LogInfo("node %s has left: it has stopped, died or been cut off", Quote(node));
  }
  for (const auto& [node, member] : members_->by_name) {
    if (before->IsListed(member.process()) || deps_.IsSelf(member.process())) continue;
    LogInfo("node %s has joined, at %s", Quote(node), member.address());
  }
}

void Catalog::OnHealthChanged() {
  ClaimName();
  for (auto& [key, model] : models_) WriteNext(model);
  const absl::Status health = Health();
  if (std::exchange(logged_health_, std::string(health.message())) == health.message()) return;
  if (health.ok()) {
    const size_t others = stored_members_.size() - stored_members_.count(deps_.self.node());
    LogInfo("joined cluster %s, with %s", Quote(deps_.cluster), FormatCount(others, "other node"));
  } else if (!absl::IsAborted(health)) {
    LogWarning("%s", health.message());
  }
}

void Catalog::SetMember(const wire::Member& member) {
  member_ = member;
  ClaimName();
}

// An entry with our address that predates our claim was left by an earlier run of this daemon.
bool Catalog::IsOurs(const wire::Member& entry) const {
  return deps_.IsSelf(entry.process()) ||
         (claimed_in_session_ == 0 && entry.address() == member_.address());
}

void Catalog::ClaimName() {
  if (claiming_ || !mirror_.connection().ok()) return;
  if (const auto holder = stored_members_.find(deps_.self.node());
      holder != stored_members_.end()) {
    if (!IsOurs(holder->second)) return;
    if (holder->second.SerializeAsString() == member_.SerializeAsString() &&
        claimed_in_session_ == mirror_.session_id()) {
      return;
    }
  }
  // Restore groups' records first. Other nodes assume that a listed member has done so (see
  // AwaitsRanks).
  if (std::ranges::any_of(models_, [](const auto& entry) {
        return entry.second.needs_restoring && !entry.first.group.empty();
      })) {
    return;
  }
  claiming_ = true;
  wire::Write claim;
  claim.set_key(FormatKey(MemberKey{deps_.self.node()}));
  claim.set_value(member_.SerializeAsString());
  claim.set_leased(true);
  mirror_.CompareAndSwap(
      std::move(claim),
      Then<bool>([this, session = mirror_.session_id()](const absl::StatusOr<bool>& claimed) {
        claiming_ = false;
        if (claimed.value_or(false)) claimed_in_session_ = session;
        OnHealthChanged();
      }));
}

void Catalog::WriteNext(Model& model) {
  if (model.being_written) return;
  model.updates.remove_if([](const PendingUpdate& update) { return !update.reply.pending(); });
  const ModelKey& key = model.view.key;
  if (!key.group.empty() && !mirror_.IsLoaded(GroupTopic(key))) return;
  if (model.needs_restoring && mirror_.connection().ok()) {
    return Write(model, *model.view.record, /*updates=*/0);
  }
  while (!model.updates.empty() && Health().ok()) {
    PendingUpdate& update = model.updates.front();
    const wire::Model& before = *model.view.record;
    wire::Model record = before;
    const absl::Status changed = update.change(record);
    const bool is_too_soon = AwaitsRanks(before) && HaveSameRanks(before.group(), record.group());
    if (changed.ok() && !is_too_soon && record.SerializeAsString() != before.SerializeAsString()) {
      const size_t updates = 1 + (key.group.empty() ? 0 : AddLaterUpdates(model, record));
      record.set_revision(record.revision() + 1);
      record.set_catalog(mirror_.catalog_id());
      if (record.origin() == 0) record.set_origin(runtime().Random() | 1U);
      return Write(model, record, updates);
    }
    update.reply(changed.ok() ? absl::StatusOr<ModelRecord>(model.view.record) : changed);
    model.updates.pop_front();
  }
}

// Applies further queued updates to `record`, and returns how many. A node's ranks join and leave a
// group together, and sharing one write reduces contention. An update that fails is left queued.
size_t Catalog::AddLaterUpdates(Model& model, wire::Model& record) {
  size_t added = 0;
  for (const PendingUpdate& update : model.updates | std::views::drop(1)) {
    wire::Model further = record;
    if (!update.change(further).ok()) break;
    record = std::move(further);
    ++added;
  }
  return added;
}

// `record` includes the first `updates` queued updates. Zero means that it is being restored.
void Catalog::Write(Model& model, const wire::Model& record, size_t updates) {
  const ModelKey& key = model.view.key;
  wire::Write write;
  if (key.group.empty()) {
    write.set_key(FormatKey(key));
    write.set_value(record.SerializeAsString());
  } else {
    write = WriteGroup(mirror_.entries(), key, &record);
  }
  const auto on_written = [this, &model, updates,
                           before = model.view.record](const absl::StatusOr<bool>& written) {
    model.being_written = false;
    const bool refused = absl::IsInvalidArgument(written.status());  // A retry would fail too.
    if (refused) model.needs_restoring = false;
    for (PendingUpdate& update : model.updates | std::views::take(updates)) {
      if (refused) update.reply(written.status());
      if (written.value_or(false)) update.reply(before);
    }
    WriteNext(model);
    if (updates == 0 && !model.view.key.group.empty()) ClaimName();
  };
  model.being_written = true;
  mirror_.CompareAndSwap(std::move(write), Then<bool>(on_written));
}

// For a group's key, the task also waits until the group's record is loaded.
void Catalog::AfterCatchUp(const ModelKey& key, absl::AnyInvocable<void(bool caught_up) &&> task) {
  UseGroup(key);
  const auto finish = [this, id = ++reads_started_](const absl::StatusOr<bool>& caught_up) {
    if (auto read = reads_.extract(id)) std::move(read.mapped().task)(caught_up.value_or(false));
  };
  reads_[reads_started_] = {std::move(task), After(kCatchUpPatience, [finish] { finish(false); })};
  mirror_.CatchUp(Then<bool>([this, key, finish](const absl::StatusOr<bool>& done) {
    if (!done.ok() || key.group.empty()) return finish(done);
    mirror_.WhenLoaded(GroupTopic(key), Then<bool>(finish));
  }));
}

Catalog::Model& Catalog::ModelAt(const ModelKey& key) {
  Model& model = models_[key];
  model.view.key = key;
  return model;
}

ModelView Catalog::ViewOf(const ModelKey& key, bool caught_up) const {
  const auto found = models_.find(key);
  ModelView view = found == models_.end() ? ModelView{.key = key} : found->second.view;
  if (mirror_.session_id() == 0 && rpc::IsOtherUsersFault(mirror_.connection()))
    view.shut_out = Health();
  view.members = members_;
  view.catalog = mirror_.connection().ok() ? absl::OkStatus() : Health();
  view.confirmed = caught_up && mirror_.settled();
  view.serial = std::max(view.serial, members_serial_);
  strays_.AddRosters(key, view.rosters);
  if (!key.group.empty()) {
    const ModelView followed = ViewOf({key.name_space, key.model});
    view.followed = followed.record;
    view.rosters = followed.rosters;
    view.confirmed = view.confirmed && mirror_.IsLoaded(GroupTopic(key));
    view.awaits_ranks = AwaitsRanks(*view.record);
    view.serial = std::max(view.serial, followed.serial);
  }
  return view;
}

bool Catalog::AwaitsRanks(const wire::Model& record) const {
  return record.catalog() != mirror_.catalog_id() &&
         std::ranges::any_of(record.group().members(), [this](const wire::Group::Member& rank) {
           return !stored_members_.contains(rank.node().node());
         });
}

absl::Status Catalog::Health() const {
  if (!mirror_.connection().ok()) {
    const absl::string_view cause = mirror_.connection().message();
    const bool has_fix = absl::StrContains(cause, "; ");
    return Unavailable("cannot join the catalog at %s (%s)%s",
                       deps_.join.empty() ? "this node" : deps_.join, cause,
                       has_fix ? "" : "; start it there, or fix --join");
  }
  const auto holder = stored_members_.find(deps_.self.node());
  if (holder != stored_members_.end() && !IsOurs(holder->second)) {
    return AlreadyExists("the daemon at %s already has the name %s; give each its own --node-name",
                         Quote(holder->second.address()), Quote(deps_.self.node()));
  }
  if (claimed_in_session_ != mirror_.session_id() || !mirror_.settled()) {
    return Aborted("giving other nodes time to join the catalog");
  }
  return absl::OkStatus();
}

}  // namespace rdmad::catalog
