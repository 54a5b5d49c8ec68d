#include "daemon/catalog/mirror.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"

namespace rdmad::catalog {
namespace {

constexpr absl::Duration kWatchRetryInterval = absl::Milliseconds(200);

}  // namespace

Mirror::Mirror(const std::shared_ptr<Mailbox>& owner, std::unique_ptr<KeyValueStore> store,
               Listener listener)
    : Activity(owner), store_(std::move(store)), listener_(std::move(listener)) {
  Open();
}

const std::string* Mirror::Find(const std::string& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : &found->second.value;
}

void Mirror::Maintain(const std::string& key, std::optional<std::string> value) {
  maintained_[key] = std::move(value);
  refused_.erase(key);
  Flush(key);
}

bool Mirror::IsFlushed(const std::string& key) const {
  const auto wanted = maintained_.find(key);
  const std::string* stored = Find(key);
  if (wanted == maintained_.end() || !wanted->second) return stored == nullptr;
  return refused_.contains(key) || (stored != nullptr && *stored == *wanted->second);
}

void Mirror::CompareAndSwap(const std::string& key, std::optional<std::string> value, bool leased,
                            Reply<bool> reply) {
  if (!connection_.ok()) return reply(connection_);
  // Between the pages of a change, the copy is ahead of what the caller has been told.
  if (changed_.contains(key)) return AnswerAt(revision_, {false, std::move(reply)});
  wire::Write write;
  write.set_session(session_id());
  write.set_key(key);
  if (value) write.set_value(*std::move(value));
  write.set_leased(leased);
  const auto entry = entries_.find(key);
  write.set_if_revision(entry == entries_.end() ? 0 : entry->second.revision);
  store_->Write(std::move(write),
                Then<wire::Written>([this, reply = std::move(reply)](auto written) mutable {
                  // The store will never take that value, but is otherwise well.
                  if (absl::IsInvalidArgument(written.status())) return reply(written.status());
                  if (!written.ok()) return OnError(written.status());
                  AnswerAt(written->revision(), {written->applied(), std::move(reply)});
                }));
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

void Mirror::OnError(const absl::Status& error) {
  ForgetCallbacks();
  connection_ = error;
  settled_ = false;
  waiters_.clear();
  being_written_.clear();
  timer_ = After(kWatchRetryInterval, [this] { Open(); });
  listener_({});
}

void Mirror::Open() {
  wire::OpenSession request;
  request.set_resume(session_id());
  store_->Open(request,
               IfOk<wire::SessionOpened>([this](const auto& opened) { OnOpened(opened); }));
}

void Mirror::OnOpened(const wire::SessionOpened& opened) {
  // What cut this node off may have cut off others too, so a return always waits for them.
  const absl::Duration least = session_id() == 0 ? absl::ZeroDuration() : kSettleTime;
  settles_at_ = Now() + std::clamp(absl::Milliseconds(opened.settle_ms()), least, kSettleTime);
  if (opened.session() != session_id()) {
    for (const auto& [key, entry] : entries_) changed_.insert(key);
    entries_.clear();
    revision_ = 0;
  }
  session_ = opened;
  Watch();
  // A resumed watch may have nothing to say for a while, and there is nothing to wait for.
  if (revision_ != 0 && changed_.empty()) GoLive();
}

void Mirror::Watch() {
  wire::Watch request;
  request.set_session(session_id());
  request.set_after(revision_);
  store_->Watch(request, IfOk<wire::Changes>([this](const auto& page) { OnChanges(page); }));
}

void Mirror::OnChanges(const wire::Changes& page) {
  for (const wire::Changes::Change& change : page.changes()) {
    changed_.insert(change.key());
    if (change.has_value()) {
      entries_[change.key()] = {change.value(), change.revision()};
    } else {
      entries_.erase(change.key());
    }
  }
  revision_ = page.revision();
  Watch();
  if (page.more()) return;

  if (!connection_.ok()) {
    GoLive();
  } else if (!changed_.empty()) {
    listener_(std::exchange(changed_, {}));
  }
  while (!waiters_.empty() && waiters_.begin()->first <= revision_) {
    Waiter waiter = std::move(waiters_.extract(waiters_.begin()).mapped());
    waiter.reply(waiter.answer);
  }
}

void Mirror::GoLive() {
  connection_ = absl::OkStatus();
  timer_ = At(settles_at_, [this] {
    settled_ = true;
    listener_({});
  });
  for (const auto& [key, value] : maintained_) Flush(key);
  listener_(std::exchange(changed_, {}));
}

// One write at a time for each key, because two could overtake each other.
void Mirror::Flush(const std::string& key) {
  if (!connection_.ok() || !being_written_.insert(key).second) return;
  const std::optional<std::string>& value = maintained_.at(key);
  wire::Write write;
  write.set_session(session_id());
  write.set_key(key);
  if (value) write.set_value(*value);
  write.set_leased(true);
  store_->Write(std::move(write), Then<wire::Written>([this, key, value](const auto& written) {
                  OnFlushed(key, value, written.status());
                }));
}

void Mirror::OnFlushed(const std::string& key, const std::optional<std::string>& value,
                       const absl::Status& result) {
  // A value that the store will never take is no outage (ALONE).
  if (!result.ok() && !absl::IsInvalidArgument(result)) return OnError(result);
  being_written_.erase(key);
  if (maintained_.at(key) != value) return Flush(key);
  if (!value) maintained_.erase(key);
  if (result.ok()) return;
  LogWarning("cannot write %s to the catalog: %s", Quote(key), result.message());
  refused_.insert(key);
  // Between the pages of a change, the listener hears of it with the rest.
  if (changed_.empty()) return listener_({key});
  changed_.insert(key);
}

void Mirror::AnswerAt(uint64_t revision, Waiter waiter) {
  if (revision <= revision_ && changed_.empty()) return waiter.reply(waiter.answer);
  waiters_.emplace(revision, std::move(waiter));
}

}  // namespace rdmad::catalog
