#include "daemon/catalog/catalog.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/base/log.h"
#include "daemon/rpc/other_user.h"

namespace rdmad::catalog {
namespace {

// After this a read goes ahead on what the mirror has: an outage must not stop a pull.
constexpr absl::Duration kCatchUpPatience = absl::Seconds(1);

// How long a removed model's record stays, so that nodes which were away hear of the removal. Jobs
// that name every tensor of every step would otherwise fill the catalog (BOUNDED).
constexpr uint64_t kRemovalMemoryMicros = uint64_t{600} * 1'000'000;
constexpr absl::Duration kSweepInterval = absl::Minutes(1);

// Nodes' clocks may differ by half of that.
bool IsForgotten(const wire::Model& record, uint64_t now_micros) {
  return WasResetBefore(record, now_micros - std::min(now_micros, kRemovalMemoryMicros / 2));
}

// A value that does not parse counts as absent.
template <typename Message>
std::shared_ptr<Message> Decode(const std::string* value) {
  auto message = std::make_shared<Message>();
  return value != nullptr && message->ParseFromString(*value) ? message : nullptr;
}

bool IsWellFormed(const wire::SealedPart& part) {
  return part.rank() >= 0 && part.rank() < part.world_size() &&
         part.world_size() <= kMaxWorldSize && part.keep() >= 1 && part.keep() <= kMaxKeep;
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
      mirror_(mailbox(), std::move(store), [this](const auto& keys) { OnMirrorChanged(keys); }) {
  *member_.mutable_process() = deps.self;
  member_.set_address(deps.address);
  listeners_.on_start();
  Sweep();
}

void Catalog::Read(const ModelKey& key, Reply<ModelView> reply) {
  AfterCatchUp([this, key, reply = std::move(reply)](bool caught_up) mutable {
    reply(ViewOf(key, caught_up));
  });
}

void Catalog::List(const std::string& name_space, const std::string& model,
                   Reply<std::vector<ModelView>> reply) {
  AfterCatchUp([this, first = ModelKey{name_space, model},
                reply = std::move(reply)](bool caught_up) mutable {
    // With nothing to go on, an empty list would be a guess.
    if (models_.empty() && !mirror_.connection().ok()) return reply(Health());
    std::vector<ModelView> views;
    for (auto it = models_.lower_bound(first); it != models_.end(); ++it) {
      const ModelKey& key = it->first;
      if (!first.name_space.empty() && key.name_space != first.name_space) break;
      if (key.group.empty() && (first.model.empty() || key.model == first.model)) {
        views.push_back(ViewOf(key, caught_up));
      } else if (!first.name_space.empty() && !first.model.empty()) {
        break;
      }
    }
    reply(std::move(views));
  });
}

void Catalog::NextChange(const ModelKey& key, uint64_t seen_serial, Reply<ModelView> reply) {
  Watch({key, seen_serial, nullptr, std::move(reply)});
}

void Catalog::NextHoldings(const ModelView& seen, Reply<ModelView> reply) {
  Watch({seen.key, seen.serial, seen.holdings, std::move(reply)});
}

void Catalog::Watch(Watcher watcher) {
  ModelView view = ViewOf(watcher.key);
  if (view.serial != watcher.seen_serial ||
      (watcher.seen_holdings != nullptr && *view.holdings != *watcher.seen_holdings)) {
    return watcher.reply(std::move(view));
  }
  // Sweeping only when the list would grow keeps it bounded at a constant cost for each call.
  if (watchers_.size() == watchers_.capacity()) {
    std::erase_if(watchers_, [](const Watcher& other) { return other.reply.abandoned(); });
  }
  watchers_.push_back(std::move(watcher));
}

void Catalog::Update(const ModelKey& key, Change change, absl::Time deadline,
                     Reply<ModelRecord> reply) {
  // An update counts as open for as long as its reply is, so it needs one even if nobody waits.
  if (!reply.pending()) reply = Reply<ModelRecord>([](const absl::StatusOr<ModelRecord>&) {});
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

void Catalog::SetRoster(const ModelKey& key, const wire::Roster& roster, Reply<void> reply) {
  Model& model = ModelAt(key);
  auto rosters = std::make_shared<RostersByNode>(*model.view.rosters);
  std::optional<std::string> value;
  if (roster.has_node()) {
    (*rosters)[deps_.self.node()] = std::make_shared<wire::Roster>(roster);
    value = roster.SerializeAsString();
  } else {
    rosters->erase(deps_.self.node());
  }
  model.view.rosters = std::move(rosters);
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
  std::map<ModelKey, std::vector<std::string>> holdings;
  std::map<ModelKey, std::vector<std::string>> rosters;
  for (const std::string& text : keys) {
    const auto key = ParseKey(text);
    if (const auto* member = std::get_if<MemberKey>(&key)) {
      ReadMember(*member);
      members_changed = true;
    } else if (const auto* model = std::get_if<ModelKey>(&key)) {
      ReadRecord(ModelAt(*model));
      changed.insert(*model);
    } else if (const auto* part = std::get_if<PartKey>(&key)) {
      ReadPart(*part);
      changed.insert(part->model);
    } else if (const auto* holding = std::get_if<HoldingKey>(&key)) {
      holdings[holding->model].push_back(holding->node);
    } else if (const auto* roster = std::get_if<RosterKey>(&key)) {
      if (roster->node == deps_.self.node()) {
        ConfirmRoster(ModelAt(roster->model));
      } else {
        rosters[roster->model].push_back(roster->node);
      }
    }
  }
  for (const auto& [key, nodes] : holdings) {
    ReadByNode<HoldingKey>(key, nodes, ModelAt(key).view.holdings);
  }
  for (const auto& [key, nodes] : rosters) {
    ReadByNode<RosterKey>(key, nodes, ModelAt(key).view.rosters);
    changed.insert(key);
  }

  if (members_changed) PublishMembers();
  PublishModels(changed);
  if (members_changed) OnHealthChanged();
}

void Catalog::PublishModels(const std::set<ModelKey>& changed) {
  for (const ModelKey& key : changed) {
    ModelAt(key).view.serial = serial_;
    if (key.group.empty()) listeners_.on_model(ViewOf(key));
    AnnounceNext(ModelAt(key));
    WriteNext(ModelAt(key));
  }
  for (Watcher& watcher : std::exchange(watchers_, {})) Watch(std::move(watcher));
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
  ModelRecord stored = Decode<wire::Model>(mirror_.Find(FormatKey(model.view.key)));
  if (stored == nullptr || !IsWellFormed(*stored)) stored = std::make_shared<wire::Model>();
  // What this catalog has decided stands, even against a longer history from before its restart.
  // So does its deletion of a record that it had.
  const uint64_t catalog = mirror_.catalog_id();
  const bool was_deleted = stored->revision() == 0 && model.seen_in_catalog == catalog;
  if (stored->revision() != 0) model.seen_in_catalog = catalog;
  model.needs_restoring = stored->catalog() != catalog && !was_deleted &&
                          stored->revision() < model.view.record->revision() &&
                          !IsForgotten(*model.view.record, deps_.clock.NowMicros());
  if (model.needs_restoring) return;
  model.view.record = model.view.key.group.empty() ? removals_.Amend(stored) : stored;
  model.needs_restoring = model.view.record != stored;
}

void Catalog::ReadPart(const PartKey& key) {
  auto& parts = ModelAt(key.model).view.sealed_parts;
  auto part = Decode<wire::SealedPart>(mirror_.Find(FormatKey(key)));
  if (part != nullptr && IsWellFormed(*part)) {
    parts[key.part] = std::move(part);
  } else {
    parts.erase(key.part);
  }
}

template <typename Key, typename ByNode>
void Catalog::ReadByNode(const ModelKey& key, const std::vector<std::string>& nodes,
                         std::shared_ptr<const ByNode>& by_node) const {
  using Message = std::remove_const_t<typename ByNode::mapped_type::element_type>;
  auto fresh = std::make_shared<ByNode>(*by_node);
  for (const std::string& node : nodes) {
    auto message = Decode<Message>(mirror_.Find(FormatKey(Key{key, node})));
    if (message != nullptr && message->node().node() == node) {
      (*fresh)[node] = std::move(message);
    } else {
      fresh->erase(node);
    }
  }
  by_node = std::move(fresh);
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
    LogInfo("joined cluster %s, with %d other nodes", Quote(deps_.cluster),
            stored_members_.size() - stored_members_.count(deps_.self.node()));
  } else if (!absl::IsAborted(health)) {
    LogWarning("%s", health.message());
  }
}

void Catalog::SetMember(const wire::Member& member) {
  member_ = member;
  ClaimName();
}

// An entry with our address that was there before ours is an earlier life's.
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
  // Others take a member to have written back what it knows of groups (see AwaitsRanks).
  if (std::ranges::any_of(models_, [](const auto& entry) {
        return entry.second.needs_restoring && !entry.first.group.empty();
      })) {
    return;
  }
  claiming_ = true;
  mirror_.CompareAndSwap(
      FormatKey(MemberKey{deps_.self.node()}), member_.SerializeAsString(), /*leased=*/true,
      Then<bool>([this, session = mirror_.session_id()](const absl::StatusOr<bool>& claimed) {
        claiming_ = false;
        if (claimed.value_or(false)) claimed_in_session_ = session;
        OnHealthChanged();
      }));
}

void Catalog::WriteNext(Model& model) {
  if (model.being_written) return;
  model.updates.remove_if([](const PendingUpdate& update) { return !update.reply.pending(); });
  if (model.needs_restoring && mirror_.connection().ok()) {
    return Write(model, *model.view.record, /*for_update=*/false);
  }
  while (!model.updates.empty() && Health().ok()) {
    PendingUpdate& update = model.updates.front();
    const wire::Model& before = *model.view.record;
    wire::Model record = before;
    const absl::Status changed = update.change(record);
    const bool is_too_soon = AwaitsRanks(before) && HaveSameRanks(before.group(), record.group());
    if (changed.ok() && !is_too_soon && record.SerializeAsString() != before.SerializeAsString()) {
      record.set_revision(record.revision() + 1);
      record.set_catalog(mirror_.catalog_id());
      if (record.origin() == 0) record.set_origin(runtime().Random() | 1U);
      return Write(model, record, /*for_update=*/true);
    }
    update.reply(changed.ok() ? absl::StatusOr<ModelRecord>(model.view.record) : changed);
    model.updates.pop_front();
  }
}

void Catalog::Write(Model& model, const wire::Model& record, bool for_update) {
  model.being_written = true;
  mirror_.CompareAndSwap(FormatKey(model.view.key), record.SerializeAsString(), /*leased=*/false,
                         Then<bool>([this, &model, for_update, before = model.view.record](
                                        const absl::StatusOr<bool>& written) {
                           model.being_written = false;
                           if (absl::IsInvalidArgument(written.status())) {  // For good.
                             model.needs_restoring = false;
                             if (for_update) model.updates.front().reply(written.status());
                           } else if (for_update && written.value_or(false)) {
                             model.updates.front().reply(before);
                           }
                           WriteNext(model);
                           if (!for_update && !model.view.key.group.empty()) ClaimName();
                         }));
}

void Catalog::Sweep() {
  sweep_ = After(kSweepInterval, [this] { Sweep(); });
  if (!Health().ok() || stored_members_.empty()) return;
  const bool is_sweeper = stored_members_.begin()->first == deps_.self.node();
  for (auto& [key, model] : models_) {
    if (IsDueToGo(model) && is_sweeper) {
      mirror_.CompareAndSwap(FormatKey(key), std::nullopt, /*leased=*/false, {});
    }
  }
  std::erase_if(models_, [](const auto& entry) {
    const Model& model = entry.second;
    const ModelView& view = model.view;
    return !model.being_written && model.updates.empty() && view.sealed_parts.empty() &&
           view.record->revision() == 0 && view.holdings->empty() && view.rosters->empty() &&
           model.announcements.empty();
  });
}

// Ranks whose nodes have died never leave their group, so every node times how long they are away.
bool Catalog::IsDueToGo(Model& model) const {
  const wire::Model& record = *model.view.record;
  const bool is_deserted =
      !record.group().members().empty() &&
      std::ranges::all_of(record.group().members(), [this](const wire::Group::Member& rank) {
        return members_->HasLeft(rank.node());
      });
  model.deserted_since =
      is_deserted ? std::min(model.deserted_since, Now()) : absl::InfiniteFuture();
  if (model.being_written || !model.updates.empty() || !model.view.sealed_parts.empty())
    return false;
  const uint64_t now = deps_.clock.NowMicros();
  return Now() - model.deserted_since >= absl::Microseconds(kRemovalMemoryMicros) ||
         WasResetBefore(record, now - std::min(now, kRemovalMemoryMicros));
}

void Catalog::AfterCatchUp(absl::AnyInvocable<void(bool caught_up) &&> task) {
  const auto finish = [this, id = ++reads_started_](bool caught_up) {
    if (auto read = reads_.extract(id)) std::move(read.mapped().task)(caught_up);
  };
  reads_[reads_started_] = {std::move(task), After(kCatchUpPatience, [finish] { finish(false); })};
  mirror_.CatchUp(Then<bool>([finish](const absl::StatusOr<bool>& done) { finish(done.ok()); }));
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
