#include "daemon/catalog/catalog_host.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/catalog/key_value_store.h"
#include "daemon/catalog/keys.h"

namespace rdmad::catalog {
namespace {

// How often the host ends dead sessions, and answers watches that have waited for kWatchWait.
constexpr absl::Duration kTickInterval = absl::Milliseconds(250);
// Leased keys come in bursts: a part for each rank, or a roster for each node. So their changes are
// batched for kGatheringTime, or until the next compare-and-swap. Shared keys wait for
// `max(kGatheringTime, kGatheringTimeOfNode * nodes)`, so that the host sends no more answers a
// second in a large cluster than in a small one.
constexpr absl::Duration kGatheringTime = absl::Milliseconds(2);
constexpr absl::Duration kGatheringTimeOfNode = absl::Microseconds(200);
// The size of one page of a watch or a scan.
constexpr uint64_t kMaxChangesBytes = 1 * kMiB;
constexpr size_t kMaxCatalogSessions = 16'384;
constexpr size_t kMaxKeys = 1'000'000;  // Also the limit on followed topics.

template <typename Message>
std::optional<std::string> ValueIn(const Message& message) {
  return message.has_value() ? std::optional(message.value()) : std::nullopt;
}

}  // namespace

CatalogHost::CatalogHost(const Dependencies& deps)
    : Actor(deps.catalog_host), deps_(deps), catalog_id_(runtime().Random()) {}

void CatalogHost::Open(const wire::Process& from, const wire::OpenSession& request,
                       Reply<wire::Response> reply) {
  if (!hosting_since_) {
    if (!deps_.join.empty() && !deps_.IsSelf(from)) {
      return reply(Unavailable("node %s does not host the catalog; it joins %s, and so should all",
                               Quote(deps_.self.node()), deps_.join));
    }
    hosting_since_ = Now();
    Tick();
  }
  if (sessions_.size() >= kMaxCatalogSessions && !sessions_.contains(request.resume())) {
    return reply(ResourceExhausted("the built-in catalog is full, at %d nodes", sessions_.size()));
  }
  const uint64_t id = sessions_.contains(request.resume()) ? request.resume() : runtime().Random();
  sessions_[id].expires = Now() + kSessionLifetime;

  wire::Response response;
  wire::SessionOpened& opened = *response.mutable_session_opened();
  opened.set_session(id);
  opened.set_catalog(catalog_id_);
  opened.set_host_incarnation(deps_.self.incarnation());
  if (!deps_.address.empty()) {
    opened.set_settle_ms(absl::ToInt64Milliseconds(*hosting_since_ + kSettleTime - Now()));
  }
  reply(std::move(response));
}

void CatalogHost::Write(const wire::Process& /*from*/, const wire::Write& request,
                        Reply<wire::Response> reply) {
  const absl::StatusOr<Session*> writer = Renew(request.session());
  if (!writer.ok()) return reply(writer.status());
  const auto entry = entries_.find(request.key());
  const bool exists = entry != entries_.end() && entry->second.value.has_value();
  const auto is_new = [this](const wire::Write::Extra& extra) {
    return extra.has_value() && !entries_.contains(extra.key());
  };
  if (entries_.size() >= kMaxKeys &&
      ((!exists && request.has_value()) || std::ranges::any_of(request.extras(), is_new))) {
    return reply(ResourceExhausted("the built-in catalog is full, at %d keys", kMaxKeys));
  }
  const bool applied =
      !request.has_if_revision() || request.if_revision() == (exists ? entry->second.revision : 0);
  if (applied && (exists || request.has_value() || !request.extras().empty())) {
    const uint64_t owner = request.leased() ? request.session() : 0;
    Set(request.key(), ValueIn(request), owner);
    for (const wire::Write::Extra& extra : request.extras())
      Set(extra.key(), ValueIn(extra), owner);
    const bool is_shared = TopicOf(request.key()).empty();
    if (!request.has_if_revision()) {
      TellLater(is_shared);
    } else {
      is_shared ? TellAll() : TellFollowers();
    }
  }
  wire::Response response;
  response.mutable_written()->set_applied(applied);
  response.mutable_written()->set_revision(Tell(**writer));
  reply(std::move(response));
}

void CatalogHost::Watch(const wire::Process& /*from*/, const wire::Watch& request,
                        Reply<wire::Response> reply) {
  const absl::StatusOr<Session*> found = Renew(request.session());
  if (!found.ok()) return reply(found.status());
  Session& session = **found;
  if (!request.has_after()) {
    wire::Response response;
    response.mutable_changes()->set_revision(Tell(session));
    return reply(std::move(response));
  }
  session.seen_revision = request.after();
  while (!session.unseen.empty() && session.unseen.begin()->first <= request.after()) {
    session.unseen_at.erase(session.unseen.extract(session.unseen.begin()).mapped());
  }
  session.watch = std::move(reply);
  session.watch_until = Now() + kWatchWait;
  // A first watch is a request for the contents, even if there are none.
  request.after() == 0 ? AnswerWatch(session) : AnswerIfAwaited(session);
}

void CatalogHost::Hold(const wire::Process& /*from*/, const wire::Lifeline& request,
                       Reply<wire::Response> reply) {
  const absl::StatusOr<Session*> session = Renew(request.session());
  if (!session.ok()) return reply(session.status());
  std::exchange((*session)->lifeline, std::move(reply))(wire::Response());
}

void CatalogHost::Follow(const wire::Process& /*from*/, const wire::Follow& request,
                         Reply<wire::Response> reply) {
  const absl::StatusOr<Session*> found = Renew(request.session());
  if (!found.ok()) return reply(found.status());
  Session& session = **found;
  for (const std::string& topic : request.topics()) {
    const auto known = session.topics.find(topic);
    if (known != session.topics.end() && known->second > request.serial()) continue;
    if (request.stop()) {
      session.topics.erase(topic);
      followers_.erase({topic, request.session()});
      continue;
    }
    if (known == session.topics.end() && followers_.size() >= kMaxKeys) {
      return reply(ResourceExhausted("the built-in catalog is full, at %d topics", kMaxKeys));
    }
    if (topic.empty() || topic != TopicOf(topic)) {
      return reply(InvalidArgument("%s is not a topic", Quote(topic)));
    }
    session.topics[topic] = request.serial();
    followers_.emplace(topic, request.session());
    session.MarkUnseen(topic, ++revision_);
    for (auto next = entries_.upper_bound(topic);
         next != entries_.end() && absl::StartsWith(next->first, topic); ++next) {
      session.MarkUnseen(next->first, ++revision_);
    }
  }
  Tell(session);
  reply(wire::Response());
}

void CatalogHost::Scan(const wire::Process& /*from*/, const wire::Scan& request,
                       Reply<wire::Response> reply) {
  if (const auto session = Renew(request.session()); !session.ok()) return reply(session.status());
  wire::Response response;
  wire::Changes& page = *response.mutable_changes();
  uint64_t size_bytes = 0;
  for (auto next = entries_.upper_bound(std::max(request.prefix(), request.after()));
       next != entries_.end() && absl::StartsWith(next->first, request.prefix()); ++next) {
    if (size_bytes >= kMaxChangesBytes) {
      page.set_more(true);
      break;
    }
    Describe(next->first, *page.add_changes());
    size_bytes += page.changes().rbegin()->ByteSizeLong();
  }
  reply(std::move(response));
}

absl::StatusOr<CatalogHost::Session*> CatalogHost::Renew(uint64_t id) {
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return Unavailable("the catalog session has ended");
  found->second.expires = Now() + kSessionLifetime;
  return &found->second;
}

void CatalogHost::Session::MarkUnseen(const std::string& key, uint64_t revision) {
  unseen.erase(std::exchange(unseen_at[key], revision));
  unseen[revision] = key;
}

void CatalogHost::Set(const std::string& key, std::optional<std::string> value, uint64_t session) {
  const std::string topic = TopicOf(key);
  if (!topic.empty() && key == topic) return;
  Entry& entry = entries_[key];
  keys_by_revision_.erase(entry.revision);
  const uint64_t owner = value ? session : 0;
  entry = {std::move(value), ++revision_, owner};
  if (topic.empty()) {
    keys_by_revision_[revision_] = key;
    shared_revision_ = revision_;
    return;
  }
  if (!entry.value) entries_.erase(key);
  for (auto next = followers_.lower_bound({topic, 0});
       next != followers_.end() && next->first == topic; ++next) {
    sessions_.at(next->second).MarkUnseen(key, revision_);
    untold_.insert(next->second);
  }
}

void CatalogHost::TellLater(bool is_shared) {
  if (is_shared && !telling_all_) {
    telling_all_ = After(std::max(kGatheringTime, kGatheringTimeOfNode * sessions_.size()),
                         [this] { TellAll(); });
  }
  if (!untold_.empty() && !telling_followers_) {
    telling_followers_ = After(kGatheringTime, [this] { TellFollowers(); });
  }
}

void CatalogHost::TellAll() {
  telling_all_.reset();
  for (auto& [id, session] : sessions_) {
    Tell(session);
    if (Now() >= session.watch_until && session.watch.pending() && !session.watch.abandoned()) {
      AnswerWatch(session);
    }
  }
}

void CatalogHost::TellFollowers() {
  telling_followers_.reset();
  for (const uint64_t id : std::exchange(untold_, {})) {
    if (const auto session = sessions_.find(id); session != sessions_.end()) Tell(session->second);
  }
}

// Makes the session's watch deliver every change so far that concerns it, and returns the revision
// of the last such change.
uint64_t CatalogHost::Tell(Session& session) {
  const uint64_t last_unseen = session.unseen.empty() ? 0 : session.unseen.rbegin()->first;
  session.awaited_revision = std::max({session.awaited_revision, shared_revision_, last_unseen});
  AnswerIfAwaited(session);
  return session.awaited_revision;
}

void CatalogHost::AnswerIfAwaited(Session& session) {
  if (session.seen_revision < session.awaited_revision && session.watch.pending() &&
      !session.watch.abandoned()) {
    AnswerWatch(session);
  }
}

// Merges the shared keys with those of the session's topics, by revision.
void CatalogHost::AnswerWatch(Session& session) {
  wire::Response response;
  wire::Changes& page = *response.mutable_changes();
  uint64_t size_bytes = 0;
  auto shared = keys_by_revision_.upper_bound(session.seen_revision);
  auto own = session.unseen.begin();
  const auto has_more = [&] {
    return shared != keys_by_revision_.end() || own != session.unseen.end();
  };
  while (has_more() && size_bytes < kMaxChangesBytes) {
    const bool is_shared = own == session.unseen.end() ||
                           (shared != keys_by_revision_.end() && shared->first < own->first);
    const auto& [revision, key] = is_shared ? *shared++ : *own++;
    wire::Changes::Change& change = *page.add_changes();
    Describe(key, change);
    if (const auto topic = session.topics.find(key); topic != session.topics.end()) {
      change.set_follow(topic->second);
    }
    size_bytes += change.ByteSizeLong();
    page.set_revision(revision);
  }
  page.set_more(has_more());
  if (page.more()) {
    session.awaited_revision = revision_;
  } else {
    page.set_revision(revision_);
  }
  session.watch(std::move(response));
}

void CatalogHost::Describe(const std::string& key, wire::Changes::Change& change) const {
  change.set_key(key);
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return;
  change.set_revision(entry->second.revision);
  if (const std::optional<std::string>& value = entry->second.value) change.set_value(*value);
}

void CatalogHost::Tick() {
  EndSessions();
  TellAll();
  ForgetSeenDeletions();
  tick_ = After(kTickInterval, [this] { Tick(); });
}

void CatalogHost::EndSessions() {
  const size_t ended = std::erase_if(sessions_, [this](const auto& entry) {
    const auto& [id, session] = entry;
    const bool hung_up = session.lifeline.abandoned() || session.watch.abandoned();
    if (Now() < session.expires && !hung_up) return false;
    for (const auto& [topic, serial] : session.topics) followers_.erase({topic, id});
    return true;
  });
  if (ended == 0) return;
  std::vector<std::string> orphans;
  for (const auto& [key, entry] : entries_) {
    if (entry.session != 0 && !sessions_.contains(entry.session)) orphans.push_back(key);
  }
  for (const std::string& key : orphans) Set(key, std::nullopt, 0);
}

void CatalogHost::ForgetSeenDeletions() {
  uint64_t seen_by_all = revision_;
  for (const auto& [id, session] : sessions_) {
    seen_by_all = std::min(seen_by_all, session.seen_revision);
  }
  auto next = keys_by_revision_.upper_bound(compacted_revision_);
  while (next != keys_by_revision_.end() && next->first <= seen_by_all) {
    const auto entry = entries_.find(next->second);
    if (entry->second.value) {
      ++next;
    } else {
      entries_.erase(entry);
      next = keys_by_revision_.erase(next);
    }
  }
  compacted_revision_ = std::max(compacted_revision_, seen_by_all);
}

}  // namespace rdmad::catalog
