#include "daemon/catalog/mirror.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/keys.h"

namespace rdmad::catalog {
namespace {

constexpr absl::Duration kWatchRetryInterval = absl::Milliseconds(200);

}  // namespace

Mirror::Mirror(const std::shared_ptr<Mailbox>& owner, std::unique_ptr<KeyValueStore> store,
               Listeners listeners)
    : Activity(owner), store_(std::move(store)), listeners_(std::move(listeners)) {
  Open();
}

const std::string* Mirror::Find(const std::string& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : &found->second.value;
}

void Mirror::Maintain(const std::string& key, std::optional<std::string> value) {
  // Skip an unchanged shared key, since every node would be told of the rewrite.
  const std::string* before = FindMaintained(key);
  if (before != nullptr && value == *before && TopicOf(key).empty() && IsFlushed(key)) return;
  maintained_[key] = std::move(value);
  refused_.erase(key);
  Flush(key);
}

const std::string* Mirror::FindMaintained(const std::string& key) const {
  const auto found = maintained_.find(key);
  if (found == maintained_.end()) return nullptr;
  const std::optional<std::string>& value = found->second;
  return value ? &*value : nullptr;
}

bool Mirror::IsFlushed(const std::string& key) const {
  // The copy may not have this topic, so rely on the store's answer to the write.
  if (!TopicOf(key).empty()) return connection_.ok() && !being_written_.contains(key);
  const std::string* wanted = FindMaintained(key);
  const std::string* stored = Find(key);
  if (wanted == nullptr) return stored == nullptr;
  return refused_.contains(key) || (stored != nullptr && *stored == *wanted);
}

void Mirror::CompareAndSwap(wire::Write write, Reply<bool> reply) {
  if (!connection_.ok()) return reply(connection_);
  const std::string key = write.key();
  const std::string topic = TopicOf(key);
  // In the middle of a multi-page change, the copy is ahead of what the caller has seen. Fail the
  // swap, so that the caller retries on fresh data.
  if (topic.empty() ? changed_.contains(key) : !Under(changed_, topic).empty()) {
    return AnswerAt(revision_, {false, std::move(reply)});
  }
  write.set_session(session_id());
  write.set_if_revision(RevisionOf(key));
  auto on_written = [this, key, is_shared = topic.empty(), before = write.if_revision(),
                     reply = std::move(reply)](absl::StatusOr<wire::Written> written) mutable {
    // The store will never take that value, but is otherwise well.
    if (absl::IsInvalidArgument(written.status())) return reply(written.status());
    if (!written.ok()) return OnError(written.status());
    Waiter waiter = {written->applied(), std::move(reply)};
    if (is_shared) return AnswerAt(written->revision(), std::move(waiter));
    if (RevisionOf(key) != before) return AnswerAt(revision_, std::move(waiter));
    swaps_[key] = {before, std::move(waiter)};
  };
  store_->Write(std::move(write), Then<wire::Written>(std::move(on_written)));
}

void Mirror::WriteBlind(wire::Write write) {
  if (!connection_.ok()) return;
  write.set_session(session_id());
  store_->Write(std::move(write), IfOk<wire::Written>([](const wire::Written&) {}));
}

void Mirror::CatchUp(Reply<bool> reply) {
  if (!connection_.ok()) return reply(connection_);
  wire::Watch query;
  query.set_session(session_id());
  store_->Watch(query, IfOk<wire::Changes>(
                           [this, reply = std::move(reply)](const wire::Changes& now) mutable {
                             AnswerAt(now.revision(), {.reply = std::move(reply)});
                           }));
}

uint64_t Mirror::Follow(const std::string& topic, bool afresh) {
  const auto [entry, is_new] = topics_.try_emplace(topic);
  if (!is_new && !afresh) return entry->second.since;
  AskToFollow({topic}, /*stop=*/false);
  if (is_new) entry->second.since = follow_serial_;
  return follow_serial_;
}

void Mirror::Unfollow(const std::vector<std::string>& topics) {
  for (const std::string& topic : topics) {
    topics_.erase(topic);
    const auto keys = Under(entries_, topic);
    entries_.erase(keys.begin(), keys.end());
  }
  AskToFollow(topics, /*stop=*/true);
}

bool Mirror::IsLoaded(const std::string& topic, uint64_t serial) const {
  const auto found = topics_.find(topic);
  return found != topics_.end() && !changed_.contains(topic) &&
         found->second.loaded >= std::max(serial, found->second.since);
}

void Mirror::WhenLoaded(const std::string& topic, Reply<bool> reply) {
  if (IsLoaded(topic)) return reply(true);
  if (const auto found = topics_.find(topic); found != topics_.end()) {
    found->second.waiters.push_back(std::move(reply));
  }
}

void Mirror::Scan(const std::string& prefix, Reply<Entries> reply) {
  if (!connection_.ok()) return reply(connection_);
  wire::Scan request;
  request.set_session(session_id());
  request.set_prefix(prefix);
  ScanFrom(std::move(request), {}, std::move(reply));
}

void Mirror::ScanFrom(wire::Scan request, Entries found, Reply<Entries> reply) {
  auto on_page = [this, next = request, found = std::move(found),
                  reply = std::move(reply)](const absl::StatusOr<wire::Changes>& page) mutable {
    if (!page.ok()) return reply(page.status());
    for (const wire::Changes::Change& entry : page->changes()) {
      if (entry.has_value()) found[entry.key()] = {entry.value(), entry.revision()};
    }
    if (!page->more() || page->changes().empty()) return reply(std::move(found));
    next.set_after(page->changes().rbegin()->key());
    ScanFrom(std::move(next), std::move(found), std::move(reply));
  };
  store_->Scan(std::move(request), Then<wire::Changes>(std::move(on_page)));
}

// With no open session this sends nothing. The next session follows every topic again.
void Mirror::AskToFollow(const std::vector<std::string>& topics, bool stop) {
  constexpr size_t kTopicsInCall = 1024;
  ++follow_serial_;
  for (size_t first = 0; is_open_ && first < topics.size(); first += kTopicsInCall) {
    wire::Follow request;
    request.set_session(session_id());
    request.set_serial(follow_serial_);
    request.set_stop(stop);
    for (size_t i = first; i < std::min(topics.size(), first + kTopicsInCall); ++i) {
      request.add_topics(topics[i]);
    }
    store_->Follow(std::move(request), IfOk<bool>([](bool) {}));
  }
}

uint64_t Mirror::RevisionOf(const std::string& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? 0 : found->second.revision;
}

void Mirror::OnError(const absl::Status& error) {
  ForgetCallbacks();
  connection_ = error;
  is_open_ = false;
  settled_ = false;
  waiters_.clear();
  swaps_.clear();
  for (auto& [name, topic] : topics_) topic.waiters.clear();
  being_written_.clear();
  queued_.clear();
  timer_ = After(kWatchRetryInterval, [this] { Open(); });
  listeners_.on_changed({});
}

void Mirror::Open() {
  wire::OpenSession request;
  request.set_resume(session_id());
  store_->Open(request,
               IfOk<wire::SessionOpened>([this](const auto& opened) { OnOpened(opened); }));
}

void Mirror::OnOpened(const wire::SessionOpened& opened) {
  // After a reconnection, always wait to settle: whatever cut this node off may have cut off
  // others.
  const absl::Duration least = session_id() == 0 ? absl::ZeroDuration() : kSettleTime;
  settles_at_ = Now() + std::clamp(absl::Milliseconds(opened.settle_ms()), least, kSettleTime);
  if (opened.session() != session_id()) {
    for (const auto& [key, entry] : entries_) changed_.insert(key);
    entries_.clear();
    revision_ = 0;
  }
  session_ = opened;
  is_open_ = true;
  loading_.clear();
  for (const auto& [name, topic] : topics_) loading_.insert(name);
  AskToFollow({loading_.begin(), loading_.end()}, /*stop=*/false);
  for (auto& [name, topic] : topics_) topic.since = follow_serial_;
  Watch();
  // A resumed watch may have no changes for a while, so go live without waiting for any.
  if (revision_ != 0 && changed_.empty() && loading_.empty()) GoLive();
}

void Mirror::Watch() {
  wire::Watch request;
  request.set_session(session_id());
  request.set_after(revision_);
  store_->Watch(request, IfOk<wire::Changes>([this](const auto& page) { OnChanges(page); }));
}

void Mirror::OnChanges(const wire::Changes& page) {
  for (const wire::Changes::Change& change : page.changes()) Take(change);
  revision_ = page.revision();
  Watch();
  if (page.more() || !loading_.empty()) return;
  if (!connection_.ok()) return GoLive();
  const std::set<std::string> changed = std::exchange(changed_, {});
  if (!changed.empty()) listeners_.on_changed(changed);
  AnswerWaiters(changed);
}

void Mirror::Take(const wire::Changes::Change& change) {
  const std::string name = TopicOf(change.key());
  const auto topic = topics_.find(name);
  if (!name.empty() && topic == topics_.end()) return;
  changed_.insert(change.key());
  if (change.follow() != 0 && !name.empty()) {
    const auto keys = Under(entries_, name);
    for (const auto& [key, entry] : keys) changed_.insert(key);
    entries_.erase(keys.begin(), keys.end());
    topic->second.loaded = change.follow();
    if (change.follow() >= topic->second.since) loading_.erase(name);
  } else if (change.has_value()) {
    entries_[change.key()] = {change.value(), change.revision()};
  } else {
    entries_.erase(change.key());
  }
}

void Mirror::GoLive() {
  connection_ = absl::OkStatus();
  timer_ = At(settles_at_, [this] {
    settled_ = true;
    listeners_.on_changed({});
  });
  for (const auto& [key, value] : maintained_) Flush(key);
  const std::set<std::string> changed = std::exchange(changed_, {});
  listeners_.on_changed(changed);
  AnswerWaiters(changed);
}

void Mirror::AnswerWaiters(const std::set<std::string>& changed) {
  for (const std::string& key : changed) {
    const auto swap = swaps_.find(key);
    if (swap != swaps_.end() && swap->second.revision != RevisionOf(key)) {
      AnswerAt(revision_, std::move(swaps_.extract(swap).mapped().waiter));
    }
    if (!IsLoaded(key)) continue;
    for (Reply<bool>& waiter : std::exchange(topics_.at(key).waiters, {})) waiter(true);
  }
  while (!waiters_.empty() && waiters_.begin()->first <= revision_) {
    Waiter waiter = std::move(waiters_.extract(waiters_.begin()).mapped());
    waiter.reply(waiter.answer);
  }
}

// Each key has one write in flight at a time, because two could overtake each other. A node's ranks
// write to a topic in bursts, so a topic's keys share one queue, and those that had to wait are
// sent in one write.
void Mirror::Flush(const std::string& key) {
  if (!connection_.ok() || !being_written_.insert(key).second) return;
  const std::string topic = TopicOf(key);
  const auto [queue, is_idle] = queued_.try_emplace(topic.empty() ? key : topic);
  queue->second.push_back(key);
  if (is_idle) WriteNext(queue->first);
}

void Mirror::WriteNext(const std::string& queue) {
  std::deque<std::string>& keys = queued_.at(queue);
  if (keys.empty()) {
    queued_.erase(queued_.find(queue));
    return;
  }
  wire::Write write;
  write.set_session(session_id());
  write.set_leased(true);
  Values values;
  const auto add = [&](auto& change) {
    const auto& [key, value] = values.emplace_back(keys.front(), maintained_.at(keys.front()));
    change.set_key(key);
    if (value) change.set_value(*value);
    keys.pop_front();
  };
  add(write);
  while (!keys.empty() && values.size() < most_keys_in_write_) {
    add(*write.add_extras());
  }
  store_->Write(std::move(write),
                Then<wire::Written>([this, queue, values = std::move(values)](const auto& written) {
                  OnFlushed(queue, values, written.status());
                }));
}

void Mirror::OnFlushed(const std::string& queue, const Values& values, const absl::Status& result) {
  // A value that the store will never take is no outage (ALONE).
  if (!result.ok() && !absl::IsInvalidArgument(result)) return OnError(result);
  // The store may accept the same keys in smaller writes.
  const bool is_too_many = !result.ok() && values.size() > 1;
  if (is_too_many) most_keys_in_write_ = values.size() / 2;
  for (const auto& [key, value] : values) {
    if (is_too_many || maintained_.at(key) != value) {
      queued_.at(queue).push_back(key);
      continue;
    }
    being_written_.erase(key);
    if (!value) maintained_.erase(key);
    if (!result.ok()) {
      LogWarning("cannot write %s to the catalog: %s", Quote(key), result.message());
      refused_.insert(key);
    }
    listeners_.on_flushed(key);
  }
  WriteNext(queue);
}

void Mirror::AnswerAt(uint64_t revision, Waiter waiter) {
  if (revision <= revision_ && changed_.empty()) return waiter.reply(waiter.answer);
  waiters_.emplace(revision, std::move(waiter));
}

}  // namespace rdmad::catalog
